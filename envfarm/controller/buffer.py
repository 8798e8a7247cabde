"""The groups of the coming steps, which are sampled while the trainer works on this one.

A group belongs to its step from the moment that it is drawn, and that step waits for it. So none is
dropped for being slow or stale, and the order of tasks depends on the seed and the rewards alone.
A resumed run gets that order back by going through the recorded rewards of its earlier steps.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from itertools import chain
from typing import NamedTuple

from envfarm.config import Train
from envfarm.controller.concurrency import concurrently
from envfarm.controller.curriculum import Curriculum, Pick
from envfarm.controller.decisions import has_spread, last_step_to_sample
from envfarm.runs.packing import AnyGroup


class Sampled(NamedTuple):
    rewards: list[float]
    group: AnyGroup | None
    """None for a step that was taken before the run was resumed."""


Sample = Callable[[Pick, int, int], Awaitable[Sampled]]
"""Takes a task, its step, and its number in that step."""


class Buffer:
    def __init__(
        self, settings: Train, curriculum: Curriculum, sample: Sample, tasks: asyncio.TaskGroup
    ) -> None:
        self._settings = settings
        self._curriculum = curriculum
        self._sample = sample
        self._tasks = tasks
        self._steps: deque[tuple[list[Pick], asyncio.Task[list[Sampled]]]] = deque()
        self._admitted = 0

    def admit(self, version: int) -> None:
        """Starts every step whose rollouts may come from that version."""
        settings = self._settings
        while self._admitted < last_step_to_sample(version, settings.max_staleness, settings.steps):
            self._admitted += 1
            wanted = settings.groups_per_step + settings.spare_groups
            picks = [self._curriculum.pick() for _ in range(wanted)]
            self._steps.append((picks, self._tasks.create_task(self._fill(self._admitted, picks))))

    async def take(self) -> list[Sampled]:
        """All that was sampled for the next step, in the order in which it was drawn."""
        picks, filling = self._steps.popleft()
        sampled = await filling
        for pick, each in zip(picks, sampled, strict=False):
            self._curriculum.observe(pick, each.rewards)
        self._curriculum.give_back(picks[len(sampled) :])
        return sampled

    async def _fill(self, step: int, picks: list[Pick]) -> list[Sampled]:
        """Spares are taken in order, so timing changes when they run and never which."""
        places = self._settings.groups_per_step
        spares = iter(range(places, len(picks)))
        sampled: dict[int, Sampled] = {}

        async def fill_place(place: int) -> None:
            for number in chain([place], spares):
                sampled[number] = await self._sample(picks[number], step, number)
                if has_spread(sampled[number].rewards):
                    return

        await concurrently(fill_place(place) for place in range(places))
        return [sampled[number] for number in range(len(sampled))]
