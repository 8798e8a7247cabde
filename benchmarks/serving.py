"""What `envfarm serve` costs over the bare sampler, and whether swaps under load drop a request.

The client is in this process, so its work counts against the server. The two sides take turns,
and are timed in CPU seconds.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from pathlib import Path
from random import Random
from statistics import median
from typing import NamedTuple

import aiohttp
import torch

from benchmarks.deltas.steps import SMOL
from benchmarks.measure import verdict
from envfarm.config import Sampling, Train
from envfarm.config.serve import Serve
from envfarm.policy.learning import TrainerSetup
from envfarm.policy.servable import Whereabouts
from envfarm.serving import access
from envfarm.serving.queueing import Queued
from envfarm.serving.server import listening
from envfarm_trainer import models
from envfarm_trainer.completion import Completion
from envfarm_trainer.policy import HfPolicy
from envfarm_trainer.publisher import Publisher
from envfarm_trainer.trainee import Trainee

THROUGHPUT_TARGET, FIRST_TOKEN_TARGET = 0.9, 1.15
STREAMS, TOKENS, SWAPS = 8, 16, 20


class Said(NamedTuple):
    first_seconds: float
    versions: list[int]
    """One for each token but a stop token."""


Side = Callable[[int, int], Awaitable[Said]]


def prompt(seed: int) -> list[int]:
    return Random(seed).choices(range(1000, 9000), k=8)


async def bare(policy: HfPolicy, seed: int, tokens: int) -> Said:
    began, moments = time.process_time(), []
    turn = Completion(prompt(seed), tokens, Random(seed), urgent=True)
    turn.on_tokens = lambda: moments.append(time.process_time())
    await policy._opened().complete(turn)
    return Said(moments[0] - began, turn.versions[: len(turn.versions) - turn.stopped])


async def streamed(session: aiohttp.ClientSession, seed: int, tokens: int) -> Said:
    """Raises unless the stream is whole."""
    began, moments, versions = time.process_time(), list[float](), list[int]()
    body = {"prompt": prompt(seed), "max_tokens": tokens, "seed": seed, "logprobs": 0}
    async with session.post("/v1/completions", json=body | {"stream": True}) as response:
        async for line in response.content:
            if line == b"data: [DONE]\n":
                return Said(moments[0] - began, versions)
            if line.strip():
                moments.append(time.process_time())
                listed = json.loads(line.removeprefix(b"data: "))["choices"][0]["logprobs"]
                versions += listed["weight_versions"] if listed else []
    raise ValueError("the stream was cut off")


async def compare(sides: tuple[Side, Side], rounds: int) -> bool:
    seeds = count()
    rates: list[list[float]] = [[], []]
    firsts: list[list[float]] = [[], []]
    for _ in range(rounds):
        for side, rate, first in zip(sides, rates, firsts, strict=True):
            first += [(await side(next(seeds), 1)).first_seconds for _ in range(3)]
            began = time.process_time()
            said = await asyncio.gather(*(side(next(seeds), TOKENS) for _ in range(STREAMS)))
            rate.append(sum(len(each.versions) for each in said) / (time.process_time() - began))
    (base, ours), (soonest, soon) = map(median, rates), map(median, firsts)
    speed = f"{ours:.1f} tokens/s, {ours / base:.2f} of the sampler's, target {THROUGHPUT_TARGET}"
    wait = f"first token in {soon * 1e3:.0f} ms, {soon / soonest:.2f} times the sampler's"
    return verdict(speed, ours >= THROUGHPUT_TARGET * base) & verdict(
        f"{wait}, target {FIRST_TOKEN_TARGET}", soon <= FIRST_TOKEN_TARGET * soonest
    )


@torch.no_grad()
def update(trainee: Trainee, version: int) -> None:
    """Of one layer, as a delta of all would take most of the time."""
    for parameter in models.layers(trainee.model)[version].parameters():
        parameter.add_(torch.randn_like(parameter), alpha=1e-5)


async def swap_under_load(policy: HfPolicy, side: Side, store: Path) -> bool:
    setup = TrainerSetup(SMOL, Train(threads=1), 0, str(store))
    trainee, follower = Trainee(setup), policy.follower()
    publisher = Publisher(trainee, setup, policy.feed())
    seeds, said, dropped = count(), list[Said](), list[Exception]()

    async def keep_asking() -> None:
        while follower.version < SWAPS:
            try:
                said.append(await side(next(seeds), TOKENS))
            except (aiohttp.ClientError, KeyError, ValueError) as error:
                dropped.append(error)

    async with asyncio.TaskGroup() as group:
        for _ in range(STREAMS // 2):
            group.create_task(keep_asking())
        for version in range(1, SWAPS + 1):
            update(trainee, version)
            await asyncio.to_thread(publisher.publish, version)
            await follower.catch_up(Whereabouts(setup.store))
            assert follower.version == version
    await follower.close()
    across = sum(len(set(each.versions)) > 1 for each in said)
    claim = f"{SWAPS} swaps: {len(dropped)} dropped, {len(said)} whole, {across} across a swap"
    return verdict(claim, not dropped and across > 0)


async def measure(rounds: int, folder: Path) -> bool:
    policy = HfPolicy(SMOL, Sampling(threads=1))
    await policy.open()
    queue, listener = Queued(await policy.responder(), STREAMS, 0), access.listen("127.0.0.1", 0)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    async with (
        listening(listener, queue, SMOL, Serve(), None, dict),
        aiohttp.ClientSession(url, raise_for_status=True) as session,
    ):
        served = partial(streamed, session)
        await served(0, 1)
        is_quick = await compare((partial(bare, policy), served), rounds)
        is_steady = await swap_under_load(policy, served, folder)
    await policy.close()
    return is_quick and is_steady


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving")
    parser.add_argument("--rounds", type=int, default=5)
    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(measure(parser.parse_args().rounds, Path(folder)))


if __name__ == "__main__":
    sys.exit(not main())
