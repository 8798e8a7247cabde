"""Metrics by step and the timeline, as columns to draw."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from envfarm.runs.timeline import Moment
from envfarm.viewer.run import Run

_MOST_MOMENTS = 300
_COUNTS = ("running", "parked", "hibernated", "spare", "memory_mib")


def curves(run: Run, names: Sequence[str] | None = None) -> dict[str, list[float | None]]:
    """By default, of every metric that is ever a number."""
    by_step = {row.step: row.model_extra or {} for row in run.steps.rows}
    steps = sorted(by_step)
    names = names or sorted({name for row in by_step.values() for name in row})
    columns = {name: [_number(by_step[step].get(name)) for step in steps] for name in names}
    drawn = {name: each for name, each in columns.items() if any(v is not None for v in each)}
    return drawn | {"step": list(steps)}


def _number(value: object) -> float | None:
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def timeline(run: Run) -> list[dict[str, Any]]:
    """A long run's moments are merged, to about what a chart can show."""
    moments: list[Moment] = []
    for moment in run.moments.rows:
        # A resume may go on from a little earlier than the last moment.
        while moments and moments[-1].seconds >= moment.seconds:
            moments.pop()
        moments.append(moment)
    size = math.ceil(len(moments) / _MOST_MOMENTS) or 1
    return [_merged(moments[at : at + size]) for at in range(0, len(moments), size)]


def _merged(moments: list[Moment]) -> dict[str, Any]:
    first, last = moments[0], moments[-1]
    whole = sum(moment.span for moment in moments) or 1
    return {
        "from": first.seconds - first.span,
        "to": last.seconds,
        "stages": moments[len(moments) // 2].stages,
        "busy": {s: sum(m.busy.get(s, 0) * m.span for m in moments) / whole for s in last.busy},
        "jobs": {s: sum(m.jobs.get(s, 0) * m.span for m in moments) / whole for s in last.jobs},
    } | {name: fmean(getattr(moment, name) for moment in moments) for name in _COUNTS}
