"""The figures of a whole run."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from heapq import nsmallest
from statistics import fmean
from typing import Any

from envfarm.runs.attention import Jump, jumps
from envfarm.runs.comparison import compare
from envfarm.runs.rows import Flag, Phase
from envfarm.runs.summary import summarise_rows
from envfarm.viewer.causes import by_cause
from envfarm.viewer.curves import curves, timeline
from envfarm.viewer.row import Row, row_json
from envfarm.viewer.run import Run

Json = dict[str, Any]

_CURVES = ("reward_mean", "entropy", "mismatch_kl", "staleness_max")
_PACE = ("wait_seconds", "train_seconds", "swap_seconds")
_MOST_CAUSES = 50
_MOST_FLAGGED = 20
_MOST_JUMPS = 1000
_MOST_TASKS = 8


def state(run: Run) -> Json:
    """What the page asks for every second."""
    tails = (run.episodes, run.steps, run.moments)
    return {
        "name": run.root.name,
        "version": run.version,
        "rewrites": run.episodes.rewrites,
        "status": run.status,
        "share_read": run.share_read,
        "episodes": len(run.episodes.rows),
        "step": run.steps.rows[-1].step if run.steps.rows else None,
        "unreadable": {tail.path.name: tail.unreadable for tail in tails if tail.unreadable},
        "notes": run.notes,
    }


def overview(run: Run) -> Json:
    """Until a backlog is read, only what does not rest on the episodes."""
    quick = {"curves": curves(run, _CURVES + _PACE), "timeline": timeline(run)}
    if run.share_read < 1:
        return quick
    rows = run.episodes.rows
    causes = list(by_cause(rows).items())
    return quick | {
        "summary": _summary(run) | {"errors": None},
        "lengths": _lengths(rows, {row.step for row in run.steps.rows}),
        "rewards": _histogram(rows),
        "hardest": _hardest(rows),
        "causes": [_cause(*cause) for cause in causes[:_MOST_CAUSES]],
        "other_causes": len(causes[_MOST_CAUSES:]),
        "flagged": {
            flag: {"count": len(found), "rows": [row_json(row) for row in found[-_MOST_FLAGGED:]]}
            for flag, found in run.derived(flagged).items()
        },
        "has_flags": any(row.scores for row in rows) or all(row.reward is None for row in rows),
        "jumps": [asdict(jump) for jump in run.derived(jumped)[:_MOST_JUMPS]],
        "jump_count": len(run.derived(jumped)),
    }


def as_json(run: Run, other: Run | None = None) -> Json:
    """What `--json` prints. A public format."""
    found = {flag: [row.id for row in rows] for flag, rows in flagged(run).items()}
    return {
        "run": str(run.path.absolute()),
        "status": run.status,
        **_summary(run),
        "worth_a_look": {**found, "jumps": [asdict(jump) for jump in jumped(run)]},
        "comparison": other and comparison(run, other),
        "unreadable_rows": state(run)["unreadable"],
    }


def comparison(run: Run, other: Run) -> Json:
    found = compare(run.episodes.rows, other.episodes.rows)
    return {
        "other": str(other.path.absolute()),
        "basis": found.basis._asdict(),
        "other_basis": found.other_basis._asdict(),
        "difference": found.difference and asdict(found.difference),
        "pairs": [vars(pair) for pair in found.pairs],
        "only_here": found.only_here,
        "only_there": found.only_there,
    }


def flagged(run: Run) -> dict[Flag, list[Row]]:
    rows = [row for row in run.episodes.rows if row.flags]
    return {flag: [row for row in rows if flag in row.flags] for flag in Flag}


def jumped(run: Run) -> list[Jump]:
    return jumps(run.episodes.rows)


def _summary(run: Run) -> Json:
    steps = [
        {"reward_mean": None, "bottleneck": _text((step.model_extra or {}).get("bottleneck"))}
        | {name: value for name, value in step if _is_amount(value)}
        for step in run.steps.rows
    ]
    return summarise_rows(run.episodes.rows, steps, run.facts).as_json()


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def _lengths(rows: Sequence[Row], taken: set[int]) -> Json:
    """Not of the steps under way, of which only the short episodes have ended."""
    steps: dict[int, list[Row]] = defaultdict(list)
    train = Phase.TRAIN
    for row in rows:
        if row.phase is train and row.step is not None and row.reward is not None:
            steps[row.step].append(row)
    order = sorted(steps.keys() & taken)
    return {
        "step": order,
        "tokens": [fmean([row.sampled_tokens for row in steps[step]]) for step in order],
        "turns": [fmean([row.turns for row in steps[step]]) for step in order],
    }


def _histogram(rows: Sequence[Row]) -> list[int]:
    """Tenths, and then exactly 1."""
    counts = [0] * 11
    for row in rows:
        if row.reward is not None:
            counts[int(row.reward * 10)] += 1
    return counts


def _hardest(rows: Sequence[Row]) -> list[Json]:
    tasks: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        if row.reward is not None:
            tasks[row.task].append(row.reward)
    ranked = ((sum(each) / len(each), -len(each), task) for task, each in tasks.items())
    return [
        {"task": task, "reward": mean, "episodes": -count}
        for mean, count, task in nsmallest(_MOST_TASKS, ranked)
    ]


def _cause(key: str, rows: list[Row]) -> Json:
    messages = len({row.error for row in rows})
    return {"key": key, "count": len(rows), "example": rows[-1].error, "messages": messages}
