"""What a run that yields costs a server's live traffic, and how much of the idle time it gets.

One server takes the same open-loop bursts of short completions three times: beside an evaluation
that yields, alone, and beside the same evaluation without `yield_to`. The evaluation also runs
alone. It is timed from its first VM to its last episode, so its start-up is in no figure.
"""

import argparse
import asyncio
import math
import os
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random
from typing import NamedTuple

import aiohttp
import psutil

from benchmarks.deltas.steps import SMOL
from benchmarks.measure import ENVFARM, verdict
from envfarm import TaskSet
from envfarm.paths import bundled
from envfarm.processes import tethered
from envfarm.runs.reader import read_transcript
from envfarm.runs.rows import EPISODES, read_episodes

LATENCY_TARGET, CAPACITY_TARGET = 1.25, 0.70
GROUP_SIZE = 4
ROLLOUTS = ("concurrency=16", "limits.turns=2", "limits.summaries=0", "sampling.turn_tokens=48")
BURST_GAP_SECONDS, REQUEST_GAP_SECONDS, LARGEST_BURST = 1.0, 0.025, 13
PROMPT_TOKENS, ANSWER_TOKENS = (3, 9), 2
MOST_FOREIGN_CORES = 0.1
_POLL_SECONDS = 0.05


class Request(NamedTuple):
    due: float
    prompt: list[int]


class Served(NamedTuple):
    sent: float
    first_seconds: float
    ended: float


def traffic(seed: int) -> Iterator[Request]:
    random, due = Random(seed), 0.0
    while True:
        due += random.expovariate(1 / BURST_GAP_SECONDS)
        for _ in range(random.randint(1, LARGEST_BURST)):
            due += random.expovariate(1 / REQUEST_GAP_SECONDS)
            yield Request(due, random.choices(range(3, 256), k=random.randint(*PROMPT_TOKENS)))


@dataclass
class Clients:
    session: aiohttp.ClientSession
    rounds: int = 0

    async def send(self, requests: Iterable[Request], end: asyncio.Future[float]) -> list[Served]:
        """Each at its time, whether or not the last has been answered."""
        began, asked, self.rounds = time.monotonic(), [], self.rounds + 1
        for due, prompt in requests:
            if (await asyncio.wait([end], timeout=max(began + due - time.monotonic(), 0)))[0]:
                break
            # A first token of its own keeps each round from finding the last one's in the cache.
            asked.append(asyncio.create_task(self.ask([self.rounds + 2, *prompt], began + due)))
        return await asyncio.gather(*asked)

    async def ask(self, prompt: list[int], due: float) -> Served:
        body = {"prompt": prompt, "max_tokens": ANSWER_TOKENS, "seed": 0, "stream": True}
        async with self.session.post("completions", json=body) as response:
            await response.content.readline()
            first = time.monotonic()
            if not (await response.read()).endswith(b"data: [DONE]\n\n"):
                sys.exit("a live request failed")
        return Served(due, first - due, time.monotonic())


@asynccontextmanager
async def envfarm(*arguments: object) -> AsyncIterator[asyncio.subprocess.Process]:
    argv = tethered([*ENVFARM, *map(str, arguments)])
    process = await asyncio.create_subprocess_exec(*argv, stdout=asyncio.subprocess.PIPE)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.communicate()


@asynccontextmanager
async def evaluating(
    out: Path, policy: str, episodes: int, *settings: str
) -> AsyncIterator[asyncio.Future[float]]:
    """From its first VM on. The future gives the seconds from then to its last episode."""
    flags = ["--tasks", out.with_name("tasks.jsonl"), "--group-size", GROUP_SIZE, "--out", out]
    flags += [word for setting in (*ROLLOUTS, *settings) for word in ("--set", setting)]
    async with envfarm("run", "--policy", policy, *flags) as run:

        def has_a_vm() -> bool:
            with suppress(psutil.Error):
                names = (child.name() for child in psutil.Process(run.pid).children())
                return any(name.startswith(("qemu", "firecracker")) for name in names)
            return False

        async def time_it() -> float:
            began = time.monotonic()
            while (out / EPISODES).read_bytes().count(b"\n") < episodes:
                assert not run.returncode, "the run failed"
                await asyncio.sleep(_POLL_SECONDS)
            return time.monotonic() - began

        while not has_a_vm():
            assert run.returncode is None, "the run ended before it had a VM"
            await asyncio.sleep(_POLL_SECONDS)
        yield (timing := asyncio.create_task(time_it()))
        timing.cancel()


def percentile(served: list[Served], share: float) -> float:
    return sorted(each.first_seconds for each in served)[math.ceil(share * len(served)) - 1]


def idle_share(served: list[Served], seconds: float) -> float:
    busy = until = 0.0
    for each in served:
        busy += max(each.ended - max(each.sent, until), 0)
        until = max(until, each.ended)
    return 1 - busy / seconds


def against(ours: list[Served], alone: list[Served]) -> tuple[str, float]:
    (median, p99), (base_median, base) = (
        (percentile(side, 0.5) * 1e3, percentile(side, 0.99) * 1e3)
        for side in (ours, alone[: len(ours)])
    )
    tail = f"p99 first token {p99:.0f} ms against {base:.0f} ms alone, {p99 / base:.2f} times"
    return f"{tail} (medians {median:.0f} and {base_median:.0f}; {len(ours)} requests)", p99 / base


def outcomes(run: Path) -> dict[str, object]:
    """Of the episodes that were scored at their first try."""
    rows = (row for row in read_episodes(run) if row.reward is not None and not row.retries)
    return {row.id: (row.stop, row.reward, _tokens(run, row.id)) for row in rows}


def _tokens(run: Path, episode: str) -> list[list[int]]:
    segments = read_transcript(run, episode, with_tokens=True).episode.segments
    return [segment.token_ids for segment in segments]


def sampled(run: Path) -> int:
    return sum(row.sampled_tokens for row in read_episodes(run))


async def measure(model: str, tasks: int, seed: int, folder: Path) -> bool:
    policy, episodes = f"hf:{model}", tasks * GROUP_SIZE
    every = TaskSet.load(f"{bundled('tasks')}/bugfix.py:heldout")
    every[:tasks].save(folder / "tasks.jsonl")
    async with envfarm("serve", "--policy", policy) as server:
        # So that no timed run has a snapshot to build.
        async with envfarm("run", "--tasks", folder / "tasks.jsonl", "--policy", "noop",
                           "--out", folder / "warm") as run:  # fmt: skip
            await run.communicate()
        assert server.stdout
        url = (await server.stdout.readline()).decode().strip()
        async with aiohttp.ClientSession(f"{url}/", raise_for_status=True) as session:
            clients = Clients(session)
            await clients.send(islice(traffic(seed + 1), 12), asyncio.Future())
            async with evaluating(folder / "alone", policy, episodes) as timing:
                alone_seconds = await timing
            yielding = f"sampling.yield_to={url}"
            async with evaluating(folder / "on", policy, episodes, yielding) as timing:
                on, on_seconds = await clients.send(traffic(seed), timing), await timing
            off = await clients.send(islice(traffic(seed), len(on)), asyncio.Future())
            async with evaluating(folder / "control", policy, episodes) as timing:
                control = await clients.send(islice(traffic(seed), len(on) // 3), timing)
    idle, (latency, ratio) = idle_share(off, on_seconds), against(on, off)
    alone, rate = sampled(folder / "alone") / alone_seconds, sampled(folder / "on") / on_seconds
    capacity = f"{rate:.1f} tokens/s, {alone:.1f} alone, and the server idle for {idle:.2f}"
    whole, expected = outcomes(folder / "on"), outcomes(folder / "alone")
    same = sum(expected.get(episode) == outcome for episode, outcome in whole.items())
    print(f"     without yield_to: {against(control, off)[0]}")
    share = rate / (alone * idle)
    kept = f"{len(whole)} of {episodes} episodes scored at the first try"
    return (
        verdict(f"{latency}, target {LATENCY_TARGET}", ratio <= LATENCY_TARGET)
        & verdict(
            f"rollouts got {share:.2f} of the idle capacity ({capacity}), target {CAPACITY_TARGET}",
            share >= CAPACITY_TARGET,
        )
        & verdict(f"{kept}, {same} with the tokens and reward of alone", len(whole) == episodes)
    )


def foreign_seconds() -> float:
    """The machine's CPU time, less that of this process and of its children that have ended."""
    machine = psutil.cpu_times()
    return machine.user + machine.nice + machine.system + machine.steal - sum(os.times()[:4])


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scavenging")
    size = f"of {GROUP_SIZE} episodes each; the traffic lasts as long as they do"
    parser.add_argument(
        "--tasks", type=int, default=12, choices=range(1, 97), metavar="N", help=size
    )
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    began, before = time.monotonic(), foreign_seconds()
    with tempfile.TemporaryDirectory() as folder:
        holds = asyncio.run(measure(options.model, options.tasks, options.seed, Path(folder)))
    # The arms take turns, so other work would move the ratios either way.
    cores = (foreign_seconds() - before) / (time.monotonic() - began)
    quiet = f"other processes used {cores:.2f} of a core; past {MOST_FOREIGN_CORES}, run it again"
    return verdict(quiet, cores <= MOST_FOREIGN_CORES) and holds


if __name__ == "__main__":
    sys.exit(not main())
