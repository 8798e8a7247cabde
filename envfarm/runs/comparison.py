"""Compares two runs task by task."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, pvariance
from typing import NamedTuple

from envfarm.runs.rows import EpisodeRow, Phase
from envfarm.runs.summary import Estimate

_Z = NormalDist().inv_cdf(0.975)


class Basis(NamedTuple):
    """Which of a run's episodes stand for it. In training, no step means each task's last."""

    phase: Phase
    step: int | None


@dataclass(frozen=True)
class TaskPair:
    task: str
    reward: float
    other_reward: float
    episodes: int
    other_episodes: int
    is_changed: bool
    """The task itself differs between the runs."""


@dataclass(frozen=True)
class Comparison:
    basis: Basis
    other_basis: Basis
    pairs: list[TaskPair]
    """The tasks that both runs scored, the largest difference first."""
    difference: Estimate | None
    """The mean over those tasks of this run's reward less the other's, with a 95% interval."""
    only_here: list[str]
    only_there: list[str]


def compare(rows: Sequence[EpisodeRow], other_rows: Sequence[EpisodeRow]) -> Comparison:
    basis, other_basis = _basis(rows), _basis(other_rows)
    ours, theirs = _by_task(rows, basis), _by_task(other_rows, other_basis)
    pairs = [_pair(task, ours[task], theirs[task]) for task in ours.keys() & theirs.keys()]
    pairs.sort(key=lambda pair: (-abs(pair.reward - pair.other_reward), pair.task))
    differences = [pair.reward - pair.other_reward for pair in pairs]
    return Comparison(
        basis=basis,
        other_basis=other_basis,
        pairs=pairs,
        difference=paired_interval(differences) if pairs else None,
        only_here=sorted(ours.keys() - theirs.keys()),
        only_there=sorted(theirs.keys() - ours.keys()),
    )


def paired_interval(differences: Sequence[float]) -> Estimate:
    """Bonett and Price's: as if there were one more task won outright, and one more lost.

    A plain t interval has no width when a few tasks all move alike, which 0-or-1 rewards often do.
    """
    padded = [*differences, 1.0, -1.0]
    mean, centre = fmean(differences), fmean(padded)
    margin = _Z * math.sqrt(pvariance(padded, centre) / len(padded))
    low, high = min(mean, centre - margin), max(mean, centre + margin)
    return Estimate(mean, max(-1.0, low), min(1.0, high))


def _basis(rows: Sequence[EpisodeRow]) -> Basis:
    sizes = Counter(row.step or 0 for row in rows if row.phase is Phase.HELDOUT)
    if sizes:
        # The last whole one: the quick episodes end first, so a part of one is no sample of it.
        return Basis(Phase.HELDOUT, max(sizes, key=lambda step: (sizes[step], step)))
    return Basis(Phase.TRAIN if any(row.phase is Phase.TRAIN for row in rows) else Phase.EVAL, None)


def _by_task(rows: Sequence[EpisodeRow], basis: Basis) -> dict[str, list[EpisodeRow]]:
    steps: dict[str, dict[int, list[EpisodeRow]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row.reward is not None and row.phase is basis.phase and basis.step in (None, row.step):
            steps[row.task][row.step or 0].append(row)
    return {task: by_step[max(by_step)] for task, by_step in steps.items()}


def _pair(task: str, ours: list[EpisodeRow], theirs: list[EpisodeRow]) -> TaskPair:
    rewards = (fmean(row.reward or 0 for row in side) for side in (ours, theirs))
    digests = {row.task_digest for row in (*ours, *theirs)} - {None}
    return TaskPair(task, next(rewards), next(rewards), len(ours), len(theirs), len(digests) > 1)
