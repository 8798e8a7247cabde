"""The controller's CPU time for each VM and for each call, with few VMs open and with many."""

import asyncio
import time
from contextlib import AsyncExitStack

from benchmarks.farm.density import settle
from benchmarks.measure import verdict
from envfarm import Farm

FEW, MANY = 100, 1000
CALLS = 3000
# Too little for all of them, at either size, so that the same share of both hibernates.
MIB_PER_VM = 11
MOST_GROWTH = 1.25


async def cpu_costs(backend: str, count: int) -> tuple[float, float]:
    async with Farm(backend, memory_mib=count * MIB_PER_VM) as farm, AsyncExitStack() as stack:
        snapshot, started = await farm.snapshot("python"), time.process_time()
        opening = (stack.enter_async_context(farm.restore(snapshot)) for _ in range(count))
        vms = await asyncio.gather(*opening)
        await settle(farm)
        per_vm = (time.process_time() - started) / count
        # The last to be opened are resident.
        callers = vms[-FEW // 10 :]
        for rounds in (3, CALLS // len(callers)):
            started = time.process_time()
            for _ in range(rounds):
                for vm in callers:
                    await vm.read("/etc/hostname")
        return per_vm, (time.process_time() - started) / CALLS


async def run(backend: str, scale: float) -> bool:
    many = round(MANY * scale)
    costs = zip(await cpu_costs(backend, FEW), await cpu_costs(backend, many), strict=True)
    verdicts = [
        verdict(
            f"controller CPU per {unit}: {small * 1e3:.2f} ms with {FEW} VMs,"
            f" {large * 1e3:.2f} ms with {many}, {large / small:.2f}x",
            large <= MOST_GROWTH * small,
        )
        for unit, (small, large) in zip(("VM", "call"), costs, strict=True)
    ]
    return all(verdicts)
