"""Run by test_host_faults.py, with the cache on a small file system of its own."""

import asyncio
import os
from contextlib import contextmanager

import pytest

from envfarm import Farm, FarmError
from envfarm.paths import home
from leaks import nothing_leaks
from support import add_task


@contextmanager
def full_disk():
    with (filler := home() / "filler").open("wb") as file:
        disk = os.statvfs(home())
        os.posix_fallocate(file.fileno(), 0, disk.f_bavail * disk.f_frsize)
    yield
    filler.unlink()


async def open_another(farm, source="python"):
    async with farm.restore(await farm.snapshot(source)):
        pass


async def main():
    async with Farm(memory_mib=4096) as farm, Farm(memory_mib=160) as crowded:
        snapshot = await farm.snapshot("python")
        async with nothing_leaks(), farm.restore(snapshot) as vm:
            await vm.exec("echo yes >/dev/shm/kept; sync")
            with full_disk():
                for attempt in (
                    vm.snapshot(),
                    open_another(farm),
                    open_another(farm, add_task(setup="true")),
                ):
                    with pytest.raises(FarmError, match=r"No space|disk is full"):
                        await attempt
                assert await vm.read("/dev/shm/kept") == b"yes\n"
                with pytest.raises(FarmError, match="disk is full"):
                    await vm.exec("head -c 5M /dev/urandom >big; sync")

        async with nothing_leaks(), crowded.restore(snapshot) as vm:
            with full_disk(), pytest.raises(FarmError, match=r"cannot make room.*disk is full"):
                await open_another(crowded)
            await open_another(crowded)
            assert (await vm.exec("echo recovered")).stdout == b"recovered\n"
    print("recovered")


asyncio.run(main())
