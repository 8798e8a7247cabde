"""Follows a run directory, and gives what a tracker should have in one order that never changes."""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from envfarm.runs.reader import read_facts
from envfarm.runs.rows import EPISODES, METRICS, EpisodeRow, Phase, read_episodes
from envfarm.runs.summary import summarise_rows


class Point(NamedTuple):
    phase: Phase
    step: int
    values: dict[str, float]

    @property
    def position(self) -> int:
        return position(self.phase, self.step)

    @property
    def metrics(self) -> dict[str, float]:
        return {f"{self.phase}/{name}": value for name, value in self.values.items()}


def position(phase: Phase, step: int) -> int:
    """A step's held-out results come between it and the next, so one number says what was sent."""
    return 2 * step + (phase is not Phase.TRAIN)


class Feed:
    def __init__(self, run: Path, start: int) -> None:
        """Positions before `start` are passed over."""
        self._run, self._next = run, start
        self._metrics, self._episodes = _Tail(run / METRICS), _Tail(run / EPISODES)
        self._steps: dict[int, dict[str, Any]] = {}
        self._last_step = 0
        self._heldout: dict[int, list[EpisodeRow]] = defaultdict(list)
        self._whole = 0

    def read(self) -> Iterator[Point]:
        """What has become final since the last call."""
        # In this order, each file is at least as new as the one before.
        self._facts = read_facts(self._run)
        self._read_the_steps()
        self._read_the_heldout()
        for point in self._final_points():
            if point.position >= self._next:
                self._next = point.position + 1
                yield point

    def close(self) -> None:
        self._metrics.close()
        self._episodes.close()

    def _read_the_steps(self) -> None:
        for row in map(json.loads, self._metrics.lines()):
            self._last_step = row["step"]
            if position(Phase.TRAIN, row["step"]) >= self._next:
                self._steps[row["step"]] = row

    def _read_the_heldout(self) -> None:
        if self._episodes.reopen():
            self._heldout.clear()
        for line in self._episodes.lines():
            if b'"heldout"' in line:
                row = EpisodeRow.model_validate(json.loads(line))
                if row.phase is Phase.HELDOUT:
                    (evaluation := self._heldout[row.step or 0]).append(row)
                    self._whole = max(self._whole, len(evaluation))

    def _final_points(self) -> Iterator[Point]:
        is_finished = self._facts.status == "finished"
        for step in sorted(self._steps.keys() | self._heldout.keys()):
            if row := self._steps.pop(step, None):
                numbers = {k: float(v) for k, v in row.items() if isinstance(v, int | float)}
                del numbers["step"]
                yield Point(Phase.TRAIN, step, numbers)
            if step in self._heldout:
                # The next step waits for the evaluation, unless a resume is taking both again.
                is_whole = step < self._last_step and len(self._heldout[step]) == self._whole
                if not (is_whole or is_finished):
                    return
                yield self._results(Phase.HELDOUT, step, self._heldout.pop(step))
        if is_finished and not self._last_step and position(Phase.EVAL, 0) >= self._next:
            yield self._results(Phase.EVAL, 0, read_episodes(self._run))

    def _results(self, phase: Phase, step: int, episodes: Iterable[EpisodeRow]) -> Point:
        summary = summarise_rows(episodes, [], self._facts)
        errors = summary.errors.total()
        values: dict[str, float] = {"episodes": summary.statuses.total() - errors, "errors": errors}
        for results in summary.results:
            values["reward_mean"] = results.reward_mean
            values |= {f"pass_at_{k}": each.value for k, each in results.pass_at.items()}
            rate = results.pass_at[1]
            values |= {"pass_at_1_low": rate.low, "pass_at_1_high": rate.high}
        return Point(phase, step, values)


class _Tail:
    """Gives each whole line of a growing file once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: BinaryIO = path.open("rb")

    def reopen(self) -> bool:
        """Starts again, and says so, if a resume has replaced the file."""
        if os.path.samestat(os.fstat(self._file.fileno()), self._path.stat()):
            return False
        self._file.close()
        self._file = self._path.open("rb")
        return True

    def lines(self) -> Iterator[bytes]:
        for line in self._file:
            if not line.endswith(b"\n"):
                self._file.seek(-len(line), os.SEEK_CUR)
                return
            if line.strip():
                yield line

    def close(self) -> None:
        self._file.close()
