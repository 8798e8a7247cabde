"""The Prometheus metrics of what a run records. No label takes a value from a task or a model."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from envfarm.episode import Status
from envfarm.runs.rows import EpisodeRow, Phase

# The ends have a bucket each, since most rewards are 0 or 1.
_BOUNDS = ("0.0", "0.25", "0.5", "0.75", "0.999", "+Inf")
_OF_THE_LAST_STEP = {
    "step": ("envfarm_step", "The number of the last training step."),
    "step_seconds": ("envfarm_step_duration_seconds", "How long the last step took."),
    "staleness_max": ("envfarm_staleness_versions", "The age of the last step's oldest token."),
    "mismatch_kl": ("envfarm_mismatch_kl", "Between sampler and trainer, in the last step."),
}


class Tally(Collector):
    """It counts from 0 in each process, as Prometheus expects of a restart."""

    def __init__(self, phases: Sequence[Phase]) -> None:
        self._phases = phases
        self._episodes: Counter[tuple[Phase, Status]] = Counter()
        self._rewards_up_to: Counter[tuple[Phase, str]] = Counter()
        self._reward_sums = dict.fromkeys(Phase, 0.0)
        self._tokens = self._retries = 0
        self._step: Mapping[str, Any] = {}

    def add_episodes(self, rows: Sequence[EpisodeRow]) -> None:
        for row in rows:
            self._episodes[row.phase, row.status] += 1
            self._tokens += row.sampled_tokens
            self._retries += row.retries
            if (reward := row.reward) is not None:
                self._reward_sums[row.phase] += reward
                self._rewards_up_to.update((row.phase, b) for b in _BOUNDS if reward <= float(b))

    def add_step(self, row: Mapping[str, Any]) -> None:
        self._step = row

    def collect(self) -> Iterator[Metric]:
        labels = ["phase", "status"]
        episodes = CounterMetricFamily("envfarm_episodes", "Episodes recorded.", labels=labels)
        # A series that began at 1 would hide the first error from `rate`.
        for key in product(self._phases, Status):
            episodes.add_metric([each.value for each in key], self._episodes[key])
        yield episodes
        rewards = HistogramMetricFamily("envfarm_reward", "Of scored episodes.", labels=["phase"])
        for phase in self._phases:
            buckets = [(bound, self._rewards_up_to[phase, bound]) for bound in _BOUNDS]
            rewards.add_metric([phase.value], buckets, self._reward_sums[phase])
        yield rewards
        yield CounterMetricFamily("envfarm_sampled_tokens", "In recorded episodes.", self._tokens)
        yield CounterMetricFamily("envfarm_retries", "Attempts lost to a fault.", self._retries)
        for column, (name, meaning) in _OF_THE_LAST_STEP.items():
            if (value := self._step.get(column)) is not None:
                yield GaugeMetricFamily(name, meaning, value)
