"""The checks behind `envfarm doctor`. Each fault comes with its remedy."""

import os
import shutil
from collections.abc import AsyncIterator, Iterator
from enum import StrEnum
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from envfarm.errors import FarmError, GuestError, InputError
from envfarm.farm import host, limits
from envfarm.farm.architecture import architecture
from envfarm.farm.farm import Farm
from envfarm.farm.images import image_map, workshop
from envfarm.paths import home

_LEAST_DISK_GIB = 3
_LEAST_MEMORY_GIB = 4
_PARKED_MIB = 16
_MOST_PTRACE_SCOPE = 1


class Verdict(StrEnum):
    OK = "ok"
    WARN = "warn"
    FAIL = "FAIL"


class Finding(NamedTuple):
    verdict: Verdict
    subject: str
    detail: str


async def check_host(backend: str) -> AsyncIterator[Finding]:
    farm = Farm(backend)
    findings = host_findings()
    for finding in findings:
        yield finding
    if all(finding.verdict is not Verdict.FAIL for finding in findings):
        yield await _boot(farm)


def host_findings() -> list[Finding]:
    """All that needs no VM."""
    findings = [*_programs(), *_backends(), *_builders(), *_image_map(), _cache()]
    return [*findings, *_capacity(), *_kernel(), _training()]


def _programs() -> Iterator[Finding]:
    for program, package in host.PACKAGES.items():
        path = host.find(program)
        yield Finding(Verdict.OK if path else Verdict.FAIL, program, path or f"install {package}")


def _backends() -> Iterator[Finding]:
    """Any one is enough."""
    try:
        table = architecture()
    except FarmError as error:
        yield Finding(Verdict.FAIL, "platform", str(error))
        return
    for program, package in ((table.qemu_program, table.qemu_package), ("bwrap", "bubblewrap")):
        path = host.find(program)
        yield _advice(program, path or "missing", bool(path), f"for its backend, install {package}")


def _builders() -> Iterator[Finding]:
    """Bundled recipes need neither."""
    for program, use in (("buildah", "Dockerfiles"), ("skopeo", "OCI references and archives")):
        path, package = host.find(program), workshop.PACKAGES[program]
        yield _advice(program, path or "missing", bool(path), f"for {use}, install {package}")


def _image_map() -> Iterator[Finding]:
    try:
        found = image_map.current_map()
    except InputError as error:
        yield Finding(Verdict.WARN, "image map", str(error))
        return
    if found.path:
        yield Finding(Verdict.OK, "image map", f"{found.path}, {len(found.images)} mapped")


def _cache() -> Finding:
    try:
        home().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        return Finding(Verdict.FAIL, "cache", f"{home()}: {error.strerror}; set ENVFARM_HOME")
    if not os.access(home(), os.W_OK):
        return Finding(Verdict.FAIL, "cache", f"{home()} is read-only; set ENVFARM_HOME")
    free = shutil.disk_usage(home()).free / 2**30
    return _advice(
        "cache",
        f"{home()}, {free:.0f} GiB free",
        free >= _LEAST_DISK_GIB,
        f"a first run needs {_LEAST_DISK_GIB}",
    )


def _capacity() -> Iterator[Finding]:
    memory, cpus = limits.available_mib() / 1024, len(os.sched_getaffinity(0))
    capacity = f"{cpus} CPUs, {memory:.1f} GiB available"
    yield _advice(
        "capacity", capacity, memory >= _LEAST_MEMORY_GIB, f"the demo needs {_LEAST_MEMORY_GIB}"
    )
    fit_in_memory = int(memory * 1024) // _PARKED_MIB
    for limit in limits.hard_limits():
        room = f"hard limit {limit.value}, room for {limit.vms} VMs in memory"
        remedy = f"{fit_in_memory} would fit, so {limit.remedy}"
        yield _advice(limit.name, room, limit.vms >= fit_in_memory, remedy)


def _kernel() -> Iterator[Finding]:
    if scope := limits.read_number(Path("/proc/sys/kernel/yama/ptrace_scope")):
        may_read = scope <= _MOST_PTRACE_SCOPE + (os.geteuid() == 0)
        remedy = f"snapshots read a VMM's memory, so set it to {_MOST_PTRACE_SCOPE} with sysctl"
        yield _advice("kernel.yama.ptrace_scope", str(scope), may_read, remedy)
    counted = Path("/proc/self/schedstat").exists()
    state = "available" if counted else "missing"
    yield _advice("scheduler statistics", state, counted, "a busy host will eat into deadlines")


def _training() -> Finding:
    try:
        versions = [f"{name} {metadata.version(name)}" for name in ("torch", "transformers")]
    except metadata.PackageNotFoundError as missing:
        return Finding(Verdict.WARN, "training", f"no {missing.name}; install the `train` extra")
    return Finding(Verdict.OK, "training", ", ".join(versions))


def _advice(subject: str, fact: str, is_fine: bool, remedy: str) -> Finding:
    return (
        Finding(Verdict.OK, subject, fact)
        if is_fine
        else Finding(Verdict.WARN, subject, f"{fact}; {remedy}")
    )


async def _boot(farm: Farm) -> Finding:
    try:
        async with farm, farm.restore(await farm.snapshot("python")) as vm:
            kernel = (await vm.exec(["uname", "-r"])).stdout.decode().strip()
            description = farm.description
    except (FarmError, GuestError) as error:
        return Finding(Verdict.FAIL, "VMs", str(error))
    return Finding(Verdict.OK, "VMs", f"{description}; a clone ran Linux {kernel}")
