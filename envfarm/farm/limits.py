"""The host's limits that bound how many VMs it can keep in memory at once."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_DESCRIPTORS_PER_VM = 4
_THREADS_PER_VM = 6


class Limit(NamedTuple):
    name: str
    value: int
    per_vm: int
    remedy: str

    @property
    def vms(self) -> int:
        return self.value // self.per_vm


def raise_soft_limits() -> None:
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC):
        _, hard = resource.getrlimit(limit)
        resource.setrlimit(limit, (hard, hard))


def hard_limits() -> Iterator[Limit]:
    """Those that the farm cannot raise by itself."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    yield Limit("open files", files, _DESCRIPTORS_PER_VM, "raise nofile in limits.conf")
    threads = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    if threads != resource.RLIM_INFINITY and os.geteuid():
        yield Limit("user processes", threads, _THREADS_PER_VM, "raise nproc in limits.conf")
    for name in ("pid_max", "threads-max"):
        if value := read_number(Path("/proc/sys/kernel", name)):
            yield Limit(f"kernel.{name}", value, _THREADS_PER_VM, "raise it with sysctl")
    if tasks := min(filter(None, map(read_number, _cgroup_files("pids.max"))), default=0):
        yield Limit("cgroup tasks", tasks, _THREADS_PER_VM, "raise TasksMax or --pids-limit")


def available_mib() -> int:
    """A container or service may be allowed far less memory than its host has free."""
    files = (*_cgroup_files("memory.max"), *_cgroup_files("memory.limit_in_bytes"))
    return min([psutil.virtual_memory().available, *filter(None, map(read_number, files))]) >> 20


def read_number(path: Path) -> int | None:
    with suppress(OSError, ValueError):
        return int(path.read_text())
    return None


def _cgroup_files(name: str) -> Iterator[Path]:
    """Where the setting may be, for this process's cgroup and those above it."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller in ("", name.partition(".")[0]):
            for folder in (Path(group), *Path(group).parents):
                yield Path(f"/sys/fs/cgroup/{controller}/{folder}/{name}")
