"""Sums up what a regrade changed."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from envfarm.episode import Grade
from envfarm.runs.regrades import RegradeRow

# Weights in another order can change a mean's last digit.
_NOISE = 1e-9
_KEPT_MOVES = 10


class Move(NamedTuple):
    size: float
    id: str
    task: str
    old: float
    new: float
    causes: list[str]


@dataclass
class Tally:
    """Of the episodes that have a reward both times."""

    episodes: int = 0
    up: int = 0
    down: int = 0
    old_total: float = 0.0
    new_total: float = 0.0

    def add(self, old: float, new: float) -> None:
        self.episodes += 1
        self.up += _order(new, old) > 0
        self.down += _order(new, old) < 0
        self.old_total += old
        self.new_total += new


class Moves:
    def __init__(self) -> None:
        self.overall = Tally()
        self.by_task: dict[str, Tally] = defaultdict(Tally)
        self.largest: list[Move] = []
        self.groups = self.reordered_groups = self.recovered = 0
        self.errors: Counter[str] = Counter()
        self.left_out: Counter[str] = Counter()

    def add_group(self, group: Sequence[RegradeRow]) -> None:
        pairs = []
        for row in group:
            if row.reward is None:
                self.errors[row.error or "unknown"] += 1
            elif row.old_reward is None:
                self.recovered += 1
            else:
                pairs.append((row.old_reward, row.reward))
                self._add(row, row.old_reward, row.reward)
        self.groups += len(pairs) > 1
        self.reordered_groups += any(
            _order(a[0], b[0]) != _order(a[1], b[1]) for a, b in combinations(pairs, 2)
        )

    def _add(self, row: RegradeRow, old: float, new: float) -> None:
        self.overall.add(old, new)
        self.by_task[row.task].add(old, new)
        if _order(old, new):
            move = Move(abs(new - old), row.id, row.task, old, new, _causes(row))
            self.largest = heapq.nsmallest(
                _KEPT_MOVES, [*self.largest, move], key=lambda m: (-m.size, m.id)
            )


def _order(first: float, second: float) -> int:
    return (first > second + _NOISE) - (first < second - _NOISE)


def _causes(row: RegradeRow) -> list[str]:
    old, new = _by_label(row.old_grades), _by_label(row.grades)
    changes = ((label, old.get(label, "absent"), new.get(label, "absent")) for label in old | new)
    causes = [f"{label} {was} -> {now}" for label, was, now in changes if was != now]
    return causes or ["weights or gates"]


def _by_label(grades: Sequence[Grade]) -> dict[str, str]:
    """Graders are matched by type, and then by their order within it."""
    seen: Counter[str] = Counter()
    labelled = {}
    for grade in grades:
        seen[name := grade.grader.rpartition("/")[2]] += 1
        label = name if seen[name] == 1 else f"{name} #{seen[name]}"
        labelled[label] = f"{grade.score.value:.3g}" if grade.score else "skipped"
    return labelled
