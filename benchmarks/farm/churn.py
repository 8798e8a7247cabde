"""Create, use and destroy VMs, while some of their VMMs are killed at random moments."""

import asyncio
import gc
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.farm.memory import descendants
from benchmarks.measure import verdict
from envfarm import Farm, FarmError
from envfarm.paths import home

CYCLES = 3000
KILLED_SHARE = 0.05
AT_ONCE = 4
HANG_SECONDS = 120
MOST_GROWTH = 1.05


def holdings() -> dict[str, int]:
    gc.collect()
    me = psutil.Process()
    files: list[Path] = list(home().glob(f"live/{me.pid}-*/*"))
    counts = {"processes": len(descendants()), "descriptors": me.num_fds(), "files": len(files)}
    return counts | {"tasks": len(asyncio.all_tasks())}


def kill_a_vmm(chance: random.Random) -> bool:
    """Any one of this process's, whether it is starting, working, parked or ending."""
    with suppress(psutil.NoSuchProcess, IndexError):
        chance.choice(psutil.Process().children()).kill()
        return True
    return False


async def cycle(farm: Farm, number: int) -> str:
    """Any error but the farm's own type ends the benchmark, as does a hang."""
    try:
        async with asyncio.timeout(HANG_SECONDS), farm.restore(await farm.snapshot("python")) as vm:
            await vm.write("mine", mine := b"%d" % number)
            if number % 10 == 0:
                assert (await vm.exec(["cat", "mine"])).stdout == mine
            assert await vm.read("mine") == mine
    except FarmError:
        return "lost"
    return "done"


async def churn(farm: Farm, count: int, chance: random.Random) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    numbers, doomed = iter(range(count)), set(chance.sample(range(count), _kills(count)))

    async def kill_soon() -> None:
        await asyncio.sleep(chance.uniform(0, 0.1))
        outcomes["kills"] += kill_a_vmm(chance)

    async def work() -> None:
        for number in numbers:
            killer = [kill_soon()] if number in doomed else []
            outcomes[(await asyncio.gather(cycle(farm, number), *killer))[0] or ""] += 1

    await asyncio.gather(*(work() for _ in range(AT_ONCE)))
    await asyncio.sleep(0.2)
    return outcomes


def _kills(count: int) -> int:
    return round(count * KILLED_SHARE)


async def run(backend: str, scale: float) -> bool:
    chance, tenth, started = random.Random(0), round(CYCLES * scale / 10), time.monotonic()
    outcomes: Counter[str] = Counter()
    async with Farm(backend) as farm:
        await cycle(farm, 0)
        await asyncio.sleep(0.2)
        before, sizes = holdings(), []
        for _ in range(10):
            outcomes += await churn(farm, tenth, chance)
            sizes.append(psutil.Process().memory_info().rss / 2**20)
            print(dict(outcomes), file=sys.stderr)
        leaked = {kind: count - before[kind] for kind, count in holdings().items()}
    done, lost, kills = (outcomes[name] for name in ("done", "lost", "kills"))
    summary = f"{done + lost} cycles in {time.monotonic() - started:.0f} s, none hung"
    memory = f"controller memory: {sizes[0]:.1f} MiB after a tenth, {sizes[-1]:.1f} at the end"
    verdicts = [
        verdict(f"{summary}; {kills} kills gave {lost} FarmErrors", 0 < lost <= kills),
        verdict(f"leaked: {leaked}", not any(leaked.values())),
        verdict(memory, sizes[-1] <= MOST_GROWTH * sizes[0]),
    ]
    return all(verdicts)
