"""Chooses the tasks to train on, free of I/O.

A group whose rewards are all equal has no gradient. Each such group in a row halves the chance that
its task is taken when its turn comes, down to a floor, so one that comes within reach is noticed.
"""

import math
from collections import Counter
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from envfarm.policy.epochs import shuffled_epochs


class Pick(NamedTuple):
    part: int
    number: int


class Curriculum:
    def __init__(
        self, sizes: Sequence[int], weights: Sequence[float], floor: float, seed: int
    ) -> None:
        self.passed_over = 0
        self._weights = weights
        self._floor = floor
        self._orders = [shuffled_epochs(range(size), seed + n) for n, size in enumerate(sizes)]
        self._picked = [0] * len(sizes)
        self._flat_groups: Counter[Pick] = Counter()
        self._random = Random(f"curriculum:{seed}")

    def pick(self) -> Pick:
        # The part that is furthest behind, so that even a few steps keep to the weights.
        part = min(
            range(len(self._picked)), key=lambda n: (self._picked[n] + 0.5) / self._weights[n]
        )
        self._picked[part] += 1
        while self._random.random() >= self._chance(pick := Pick(part, next(self._orders[part]))):
            self.passed_over += 1
        return pick

    def observe(self, pick: Pick, rewards: Sequence[float]) -> None:
        """`rewards` leaves out errors, which say nothing of the task."""
        if len(rewards) < 2:
            return
        if math.isclose(min(rewards), max(rewards), abs_tol=1e-9):
            self._flat_groups[pick] += 1
        else:
            del self._flat_groups[pick]

    def _chance(self, pick: Pick) -> float:
        return max(self._floor, 0.5 ** self._flat_groups[pick])
