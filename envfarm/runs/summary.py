"""Sums a run up from its rows."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

from envfarm.episode import Status
from envfarm.policy.service import Spending
from envfarm.runs.reader import Facts, read_facts
from envfarm.runs.rows import EpisodeRow, Phase, read_episodes, read_metrics

_Z = NormalDist().inv_cdf(0.975)
_STAGES = ("sampler", "farm", "graders", "trainer")


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Results:
    """The episodes of one evaluation, or of all training steps. Errors count in no rate."""

    phase: Phase
    step: int | None
    scored: int
    tasks: int
    reward_mean: float
    pass_at: dict[int, Estimate]

    def as_json(self) -> dict[str, Any]:
        return {
            "phase": self.phase,
            "step": self.step,
            "episodes": self.scored,
            "groups": self.tasks,
            "reward_mean": self.reward_mean,
            "pass_at": {str(k): asdict(estimate) for k, estimate in self.pass_at.items()},
        }


@dataclass(frozen=True)
class Summary:
    statuses: Counter[str]
    errors: Counter[str]
    results: list[Results]
    seconds: dict[str, float]
    reward_curve: list[float]
    spending: Spending | None
    stop_reason: str | None
    wall_seconds: float
    resumes: int
    busy: dict[str, float]
    """Each stage's share of the time that the training steps took."""
    bottleneck: str | None
    """The stage that held up the steps for longest."""
    steps: int
    skipped_steps: int
    cut_short: set[int | None]
    """The steps whose held-out evaluation lacks episodes that another has."""

    def as_json(self) -> dict[str, Any]:
        """A public format."""
        results = sorted(self.results, key=lambda r: (r.phase is Phase.HELDOUT, r.step or 0))
        training = {
            "steps": self.steps,
            "skipped_steps": self.skipped_steps,
            "busy": self.busy,
            "bottleneck": self.bottleneck,
        }
        return {
            "episodes": {status: self.statuses[status] for status in Status},
            "errors": [{"cause": c, "episodes": n} for c, n in self.errors.most_common()],
            "results": [r.as_json() | {"cut_short": r.step in self.cut_short} for r in results],
            "training": training if self.steps else None,
            "seconds": self.wall_seconds,
            "episode_seconds": {stage: round(spent, 3) for stage, spent in self.seconds.items()},
            "policy_usage": asdict(self.spending) if self.spending else None,
            "stop_reason": self.stop_reason,
            "resumes": self.resumes,
        }


def summarise(run: Path) -> Summary:
    return summarise_rows(read_episodes(run), read_metrics(run), read_facts(run))


def summarise_rows(
    episodes: Iterable[EpisodeRow], steps: Sequence[dict[str, Any]], facts: Facts
) -> Summary:
    statuses: Counter[str] = Counter()
    errors: Counter[str] = Counter()
    heldout: Counter[int | None] = Counter()
    seconds: dict[str, float] = defaultdict(float)
    rewards: dict[tuple[Phase, int | None], dict[str, list[float]]] = defaultdict(dict)
    for row in episodes:
        statuses[row.status] += 1
        if row.phase is Phase.HELDOUT:
            heldout[row.step] += 1
        for stage, spent in row.seconds.items():
            seconds[stage] += spent
        if row.reward is None:
            errors[row.error or "unknown"] += 1
        else:
            section = (row.phase, None if row.phase is Phase.TRAIN else row.step)
            rewards[section].setdefault(row.group, []).append(row.reward)
    results = [_results(*section, list(groups.values())) for section, groups in rewards.items()]
    whole = max(heldout.values(), default=0)
    timed = [row for row in steps if row.get("step_seconds")]
    return Summary(
        statuses=statuses,
        errors=errors,
        results=results,
        seconds=dict(seconds),
        reward_curve=[row["reward_mean"] for row in steps if row["reward_mean"] is not None],
        spending=facts.policy_usage,
        stop_reason=facts.stop_reason,
        wall_seconds=facts.seconds,
        resumes=len(facts.resumes),
        busy=_busy(timed),
        bottleneck=_bottleneck(timed),
        steps=len(steps),
        skipped_steps=sum(bool(row.get("skipped")) for row in steps),
        cut_short={step for step, count in heldout.items() if count < whole},
    )


def _busy(steps: list[dict[str, Any]]) -> dict[str, float]:
    weights = [row["step_seconds"] for row in steps]
    shares = {stage: [row.get(f"busy_{stage}", 0) for row in steps] for stage in _STAGES}
    return {stage: fmean(each, weights) for stage, each in shares.items() if each}


def _bottleneck(steps: list[dict[str, Any]]) -> str | None:
    seconds: dict[str | None, float] = defaultdict(float)
    for row in steps:
        seconds[row.get("bottleneck")] += row["step_seconds"]
    return max(seconds, key=seconds.__getitem__, default=None)


def _results(phase: Phase, step: int | None, groups: list[list[float]]) -> Results:
    rewards = [reward for group in groups for reward in group]
    largest = max(map(len, groups))
    sizes = sorted({1, largest} | {k for k in (4, 16, 64) if k < largest})
    pass_at = {k: wilson([pass_at_k(g, k) for g in groups if len(g) >= k]) for k in sizes}
    return Results(phase, step, len(rewards), len(groups), fmean(rewards), pass_at)


def pass_at_k(rewards: Sequence[float], k: int) -> float:
    """The chance that k of these rollouts, drawn without replacement, hold one with reward 1."""
    failures = sum(reward < 1 for reward in rewards)
    return 1 - math.comb(failures, k) / math.comb(len(rewards), k)


def wilson(rates: Sequence[float], z: float = _Z) -> Estimate:
    """The mean of per-task rates, with a Wilson interval, of 95% by default.

    Rollouts of one task are not independent, so each task counts as one observation.
    """
    count, mean = len(rates), fmean(rates)
    shrink = 1 + z**2 / count
    centre = (mean + z**2 / (2 * count)) / shrink
    margin = z * math.sqrt(mean * (1 - mean) / count + z**2 / (4 * count**2)) / shrink
    return Estimate(mean, max(0.0, centre - margin), min(1.0, centre + margin))
