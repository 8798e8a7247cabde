"""Latencies and a clone's memory. Rivals take turns, so that noise hits both alike."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from statistics import median

from benchmarks.farm.bare import BareQemu, bare_qemu
from benchmarks.farm.memory import descendants, process_mib
from benchmarks.measure import verdict
from envfarm import Farm
from envfarm.farm.snapshot import Snapshot
from envfarm.farm.vm import VM
from envfarm.harness.file_tools import EditFile, ReadFile
from envfarm.harness.tool import ToolContext

RESTORES = 41
FORKS = 11
CALLS = 300
PARKED = 40
SOURCE = "".join(f"def f{n}(x):\n    return x + {n}\n" for n in range(30)) + "A = 0\n"


def within(name: str, ours: float, baseline: str, theirs: float, target: float) -> bool:
    claim = f"{name}: {ours * 1e3:.2f} ms, {ours / theirs:.2f}x {baseline} ({theirs * 1e3:.2f} ms)"
    return verdict(f"{claim}; target {target:g}x", ours <= target * theirs)


async def seconds(work: Awaitable[object]) -> float:
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(0.01)


async def restore_seconds(farm: Farm, snapshot: Snapshot) -> float:
    """A restore returns once the agent has replied."""
    async with AsyncExitStack() as stack:
        return await seconds(stack.enter_async_context(farm.restore(snapshot)))


async def restores(farm: Farm, bare: BareQemu) -> bool:
    ours, theirs, snapshot = [], [], await farm.snapshot("python")
    for _ in range(RESTORES):
        ours.append(await restore_seconds(farm, snapshot))
        with bare.restore() as vm:
            theirs.append(vm.restore_seconds)
    return within("restore", median(ours), "bare QEMU", median(theirs), 1.25)


async def acquires(farm: Farm, backend: str) -> bool:
    warm, cold = [], []
    async with Farm(backend, warm=1) as pooled:
        await restore_seconds(pooled, snapshot := await pooled.snapshot("python"))
        for _ in range(RESTORES):
            await until(lambda: pooled.census().spare)
            cold.append(await restore_seconds(farm, snapshot))
            warm.append(await restore_seconds(pooled, snapshot))
    return within("acquire from the warm pool", median(warm), "a restore", median(cold), 0.1)


async def parked_memory(farm: Farm, bare: BareQemu) -> bool:
    """Ours includes what the controller grows by."""
    snapshot, before = await farm.snapshot("python"), process_mib([os.getpid()])
    async with AsyncExitStack() as stack:
        for _ in range(PARKED):
            await stack.enter_async_context(farm.restore(snapshot))
        await until(lambda: farm.census().parked == PARKED)
        ours = (process_mib([os.getpid(), *descendants()]) - before) / PARKED
    with ExitStack() as bare_vms:
        for _ in range(PARKED):
            bare_vms.enter_context(bare.restore()).command("stop")
        theirs = process_mib(descendants()) / PARKED
    claim = f"a parked clone: {ours:.1f} MiB, {ours / theirs:.2f}x bare QEMU ({theirs:.1f} MiB)"
    return verdict(f"{claim}; target 1.1x", ours <= 1.1 * theirs)


async def forks_and_wakes(farm: Farm) -> bool:
    """Each of a VM that has run a command, and timed until the new process replies."""
    forks, wakes, cold, snapshot = [], [], [], await farm.snapshot("python")
    for _ in range(FORKS):
        cold.append(await restore_seconds(farm, snapshot))
        async with farm.restore(snapshot) as vm:
            await vm.exec("ls -l /etc >listing")
            started = time.perf_counter()
            async with farm.restore(await vm.snapshot()):
                forks.append(time.perf_counter() - started)
            await until(lambda: farm.census().parked)
            vm.link.residence.evict()
            await until(lambda: farm.census().hibernated)
            wakes.append(await seconds(vm.link.call("ping")))
    forked = within("live fork", median(forks), "a restore", median(cold), 4)
    return within("wake from hibernation", median(wakes), "a restore", median(cold), 4) and forked


async def file_calls(vm: VM, bare: BareQemu) -> bool:
    await vm.write("small.py", SOURCE.encode())
    context, reads, edits, pings, bare_pings = ToolContext(vm, 60), [], [], [], []
    with bare.restore() as bare_vm:
        for n in range(CALLS):
            reads.append(await seconds(ReadFile(path="small.py").run(context)))
            edit = EditFile(path="small.py", old=f"A = {n}\n", new=f"A = {n + 1}\n")
            edits.append(await seconds(edit.run(context)))
            pings.append(await seconds(vm.link.call("ping")))
            started = time.perf_counter()
            bare_vm.ping()
            bare_pings.append(time.perf_counter() - started)
    ping = median(bare_pings)
    print(f"     a ping through the farm: {median(pings) * 1e3:.2f} ms")
    read = within("read_file", median(reads), "a ping of bare QEMU", ping, 3)
    return within("edit_file", median(edits), "a ping of bare QEMU", ping, 3) and read


async def run(backend: str, scale: float) -> bool:
    bare = await bare_qemu()
    async with Farm(backend) as farm:
        verdicts = [
            await restores(farm, bare),
            await acquires(farm, backend),
            await parked_memory(farm, bare),
            await forks_and_wakes(farm),
        ]
        async with farm.restore(await farm.snapshot("python")) as vm:
            verdicts.append(await file_calls(vm, bare))
    return all(verdicts)
