"""Thousands of VMs open at once. Each runs a command, and later returns the file that it wrote."""

import asyncio
import os
import sys
import time
from contextlib import AsyncExitStack

from benchmarks.farm.memory import MemoryGuard, descendants, process_mib
from benchmarks.measure import verdict
from envfarm import Farm
from envfarm.farm.vm import VM
from envfarm.paths import home

VMS = 2000
MEMORY_MIB = 12 << 10
DISK_MIB = 20 << 10
# The rest is for the controller, the snapshot's shared pages and the kernel's own tables.
BUDGET_SHARE = 0.88


def disk_mib() -> float:
    """The whole cache, with each linked file counted once."""
    stats = [path.lstat() for path in home().rglob("*")]
    return sum({stat.st_ino: stat.st_blocks for stat in stats}.values()) / 2048


def footprint() -> tuple[float, float]:
    return process_mib([os.getpid(), *descendants()]), disk_mib()


async def settle(farm: Farm) -> None:
    while farm.census().running:
        await asyncio.sleep(0.1)


async def run(backend: str, scale: float) -> bool:
    count, started = round(VMS * scale), time.monotonic()
    budget = round(MEMORY_MIB * BUDGET_SHARE * scale)
    async with Farm(backend, memory_mib=budget) as farm, AsyncExitStack() as stack:
        host, snapshot = stack.enter_context(MemoryGuard()), await farm.snapshot("python")

        async def open_and_use(number: int) -> VM:
            vm = await stack.enter_async_context(farm.restore(snapshot))
            assert (await vm.exec(f"echo {number} >mine")).exit_code == 0
            if number % 100 == 0:
                print(f"{number}: {farm.census()}", file=sys.stderr)
            return vm

        vms = await asyncio.gather(*map(open_and_use, range(count)))
        await settle(farm)
        census, opened, footprints = farm.census(), time.monotonic(), [footprint()]
        files = await asyncio.gather(*(vm.read("mine") for vm in vms))
        await settle(farm)
        footprints.append(footprint())
    memory, disk = map(max, zip(*footprints, strict=True))
    right = sum(file == b"%d\n" % number for number, file in enumerate(files))
    print(f"     {census.parked} resident and {census.hibernated} hibernated")
    print(f"     {opened - started:.0f} s to open and use, {time.monotonic() - opened:.0f} s more")
    used = f"{memory / 1024:.1f} GiB of PSS and page tables"
    drop = f"available memory fell by at most {host.peak_mib / 1024:.1f} GiB"
    verdicts = [
        verdict(f"{right} of {count} open VMs returned their own file", right == count),
        verdict(f"{used}; {drop}; target 12", max(memory, host.peak_mib) <= MEMORY_MIB),
        verdict(f"{disk / 1024:.1f} GiB of disk; target 20", disk <= DISK_MIB),
    ]
    return all(verdicts)
