"""The checks behind `envfarm doctor`. Each fault comes with its remedy."""

import os
import resource
import shutil
from collections.abc import AsyncIterator, Iterator
from enum import StrEnum
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import psutil

from envfarm.errors import FarmError, GuestError
from envfarm.farm import host
from envfarm.farm.farm import Farm
from envfarm.paths import home

_LEAST_DISK_GIB = 3
_LEAST_MEMORY_GIB = 4
_DESCRIPTORS_PER_VM = 4


class Verdict(StrEnum):
    OK = "ok"
    WARN = "warn"
    FAIL = "FAIL"


class Finding(NamedTuple):
    verdict: Verdict
    subject: str
    detail: str


async def check_host() -> AsyncIterator[Finding]:
    findings = [*_programs(), _cache(), *_capacity(), _training()]
    for finding in findings:
        yield finding
    if all(finding.verdict is not Verdict.FAIL for finding in findings):
        yield await _boot()


def _programs() -> Iterator[Finding]:
    try:
        host.check_platform()
    except FarmError as error:
        yield Finding(Verdict.FAIL, "platform", str(error))
    for program, package in host.PACKAGES.items():
        path = shutil.which(program)
        yield Finding(Verdict.OK if path else Verdict.FAIL, program, path or f"install {package}")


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
    memory, cpus = psutil.virtual_memory().available / 2**30, len(os.sched_getaffinity(0))
    capacity = f"{cpus} CPUs, {memory:.1f} GiB available"
    yield _advice(
        "capacity", capacity, memory >= _LEAST_MEMORY_GIB, f"the demo needs {_LEAST_MEMORY_GIB}"
    )
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    room = f"hard limit {files}, room for {files // _DESCRIPTORS_PER_VM} VMs"
    yield _advice("open files", room, files >= 1024, "raise it with ulimit -Hn")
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


async def _boot() -> Finding:
    try:
        async with Farm() as farm, farm.restore(await farm.snapshot("python")) as vm:
            kernel = (await vm.exec(["uname", "-r"])).stdout.decode().strip()
    except (FarmError, GuestError) as error:
        return Finding(Verdict.FAIL, "VMs", str(error))
    return Finding(Verdict.OK, "VMs", f"{farm.description}; a clone ran Linux {kernel}")
