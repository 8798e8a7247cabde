"""A simulated trainer, and the pools that follow it."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benchmarks.simulation.hosts import Pool, World
from envfarm.episode import Group


class Learning:
    """What the training loop calls of a `Trainer` and of a `TrainablePolicy`."""

    def __init__(self, world: World) -> None:
        self.trained: Counter[str] = Counter()
        """The times that each group reached the trainer."""
        self.staleness: Counter[int] = Counter()
        self._world = world
        pools = max(world.scenario.hosts // world.scenario.hosts_per_pool, 1)
        self._pools = [Pool(f"pool-{number}") for number in range(pools)]
        world.runner.require_pools()
        for pool in self._pools:
            world.runner.set_pool(pool, 0)

    async def step(self, groups: Sequence[Group]) -> dict[str, float]:
        for group in groups:
            self.trained[group.id] += 1
            for episode in group.scored:
                # The real trainer's client sends them as JSON.
                episode.segments[0].model_dump_json()
                self.staleness[self._world.version - max(episode.segments[0].versions)] += 1
        await asyncio.sleep(self._world.scenario.train_seconds)
        self._world.version += 1
        return {"mismatch_kl": 0.0}

    async def save(self, directory: Path) -> None:
        directory.mkdir()

    async def load_weights(self, store: str, version: int) -> None:
        """As on a cluster, it does not wait for the pools."""
        scenario = self._world.scenario
        for number, pool in enumerate(self._pools):
            seconds = scenario.slow_swap_seconds if number % 10 == 4 else scenario.swap_seconds
            asyncio.get_running_loop().call_later(seconds, self._swap, pool, version)

    def _swap(self, pool: Pool, version: int) -> None:
        pool.version = version
        self._world.runner.set_pool(pool, version)
