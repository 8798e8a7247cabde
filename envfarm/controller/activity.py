"""How long each stage of the pipeline has had work to do."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple, get_args

StageName = Literal["sampler", "farm", "graders", "trainer"]
STAGES: tuple[StageName, ...] = get_args(StageName)


class Totals(NamedTuple):
    busy: dict[StageName, float]
    """The seconds in which each stage had a job."""
    jobs: dict[StageName, float]
    """The seconds of all its jobs together."""


class Activity:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._jobs: Counter[StageName] = Counter()
        self._totals = Totals(dict.fromkeys(STAGES, 0.0), dict.fromkeys(STAGES, 0.0))
        self._rates_elsewhere: Totals | None = None
        self._busy_before_lap = dict(self._totals.busy)
        self._lap_began = self._counted_until = clock()

    @contextmanager
    def busy(self, stage: StageName, instead_of: StageName | None = None) -> Iterator[None]:
        """`instead_of` is the stage whose job waits meanwhile."""
        self._move(stage, instead_of, 1)
        try:
            yield
        finally:
            self._move(stage, instead_of, -1)

    def elsewhere(self, rates: Totals) -> None:
        """What other hosts add to the totals in each second, from now on."""
        self._count()
        self._rates_elsewhere = rates

    def lap(self) -> tuple[float, dict[StageName, float]]:
        """The seconds since the last lap, and the share of them in which each stage had a job."""
        before, busy = self._busy_before_lap, self.totals().busy
        seconds, self._lap_began = self._counted_until - self._lap_began, self._counted_until
        self._busy_before_lap = busy
        return seconds, {s: (busy[s] - before[s]) / seconds if seconds else 0.0 for s in STAGES}

    def totals(self) -> Totals:
        self._count()
        return Totals(dict(self._totals.busy), dict(self._totals.jobs))

    def _move(self, stage: StageName, instead_of: StageName | None, jobs: int) -> None:
        self._count()
        self._jobs[stage] += jobs
        if instead_of:
            self._jobs[instead_of] -= jobs

    def _count(self) -> None:
        now = self._clock()
        for stage, jobs in (+self._jobs).items():
            self._totals.busy[stage] += now - self._counted_until
            self._totals.jobs[stage] += jobs * (now - self._counted_until)
        if rates := self._rates_elsewhere:
            for stage in STAGES:
                share = 0.0 if self._jobs[stage] > 0 else rates.busy[stage]
                self._totals.busy[stage] += share * (now - self._counted_until)
                self._totals.jobs[stage] += rates.jobs[stage] * (now - self._counted_until)
        self._counted_until = now
