"""What a farm must give back: processes, descriptors, scratch files and tasks."""

import asyncio
import gc
import os
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

from envfarm.paths import home

VMMS = ("qemu", "firecracker", "bwrap")


def vmms(parent=None):
    """The live VMM processes that descend from a process, by default this one."""
    children = psutil.Process(parent).children(recursive=True)
    return [child for child in children if is_alive(child, named=VMMS)]


def is_alive(process, named=""):
    try:
        return process.status() != psutil.STATUS_ZOMBIE and process.name().startswith(named)
    except psutil.NoSuchProcess:
        return False


def scratch_folders(pid=None):
    return set(home().glob(f"live/{pid or os.getpid()}-*/*"))


def descriptors():
    """All but the leases on cache entries, which a farm keeps until it closes."""
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{number}")
            if not target.startswith("/") or home() / "live" in Path(target).parents[1:]:
                found.add((number, target))
    return found


def holdings():
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    return {*vmms(), *descriptors(), *scratch_folders(), *tasks}


@asynccontextmanager
async def nothing_leaks():
    before = holdings()
    yield
    assert vmms() == []
    for _ in range(20):
        if not holdings() - before:
            return
        # A fork's files go with its object, and a transport closes on the loop's next turn.
        gc.collect()
        await asyncio.sleep(0.05)
    assert not holdings() - before
