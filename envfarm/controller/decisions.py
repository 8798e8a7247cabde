"""The controller's decisions, free of I/O."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from envfarm.controller.activity import StageName
from envfarm.episode import Episode, Group

_BUDGET_FLOOR_EPISODES = 100
_EMPTY_STEPS = 3
_HARDLY_WAITED = 0.1
_STAGE_OF: dict[str, StageName] = {
    "model": "sampler",
    "restore": "farm",
    "tools": "farm",
    "grading": "graders",
}


def episode_seed(run_seed: int, episode_id: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{run_seed}:{episode_id}".encode()).digest()[:4])


def last_step_to_sample(version: int, max_staleness: int, steps: int) -> int:
    """Step n trains version n - 1, so later steps' rollouts must wait for newer weights."""
    return min(steps, version + 1 + max_staleness)


def staleness(episode: Episode, step: int) -> int:
    """How many updates separate the episode's oldest token from the weights that it trains."""
    sampled = (v for segment in episode.segments for v in set(segment.versions) if v >= 0)
    return step - 1 - min(sampled, default=step - 1)


def is_due(step: int, every: int | None, steps: int) -> bool:
    return step == steps or bool(every and step % every == 0)


def has_spread(rewards: Sequence[float]) -> bool:
    return bool(rewards) and not math.isclose(min(rewards), max(rewards), abs_tol=1e-9)


def worth_training(groups: Sequence[Group], places: int, uses_hints: bool) -> list[Group]:
    """Those whose rewards differ, the first others for any places left, and any with a hint."""
    flat = [g for g in groups if not has_spread([episode.reward or 0 for episode in g.scored])]
    replaced = {group.id for group in flat[places - (len(groups) - len(flat)) :]}
    return [
        group
        for group in groups
        if group.id not in replaced or (uses_hints and any(e.hints for e in group.scored))
    ]


def bottleneck(
    busy: Mapping[StageName, float], waited: float, swapped: float, groups: Sequence[Group]
) -> StageName:
    """The stage to speed up first. The figures are shares of one step's time.

    With many episodes in flight, sampler, farm and graders can all be busy throughout. So they are
    told apart by where each group's slowest episode, which the trainer waits for, spent its time.
    """
    if waited < _HARDLY_WAITED or busy["trainer"] == max(busy.values()):
        return "trainer" if busy["trainer"] >= swapped else "sampler"
    spent = dict.fromkeys(_STAGE_OF.values(), 0.0)
    for group in groups:
        last = max(group.episodes, key=lambda episode: sum(episode.seconds.values()))
        for part, stage in _STAGE_OF.items():
            spent[stage] += last.seconds.get(part, 0)
    return max(spent, key=lambda stage: (spent[stage], busy[stage]))


@dataclass
class ErrorBudget:
    share: float
    planned: int
    episodes: int = 0
    errors: int = 0
    empty_steps: int = 0

    def allows_step(self, scored: int) -> bool:
        """Late in a long run, an outage would use up many steps before it was a large share."""
        self.empty_steps = 0 if scored else self.empty_steps + 1
        return self.share == 1 or self.empty_steps < _EMPTY_STEPS

    @property
    def exceeded(self) -> bool:
        """Early in a long run a few errors are a large share, so they are held against a floor."""
        return self.errors > self.share * max(
            self.episodes, min(self.planned, _BUDGET_FLOOR_EPISODES)
        )
