"""Lists of episodes: a page of those that pass the filters, or a slice of a search for text."""

import time
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

from envfarm.errors import InputError
from envfarm.runs.selection import Selection
from envfarm.viewer.causes import cause_of
from envfarm.viewer.row import Row, row_json
from envfarm.viewer.run import Run
from envfarm.viewer.transcript import may_read

PAGE = 100

_FILTERS = ("task", "step", "phase", "status", "reward", "flag", "text")
_SLICE_SECONDS = 0.1
_SLICE_MATCHES = 1000
_ORDERS: dict[str, Callable[[Row], Any]] = {
    **{name: attrgetter(name) for name in ("task", "step", "reward", "turns", "sampled_tokens")},
    "seconds": lambda row: sum(row.seconds.values()),
}


def page(run: Run, query: Mapping[str, str]) -> dict[str, Any]:
    _, admits = _filters(query)
    rows = _sorted(list(filter(admits, run.episodes.rows)), query.get("sort", ""))
    start = min(_count(query, "offset"), max(0, len(rows) - 1) // PAGE * PAGE)
    shown = [row_json(row) for row in rows[start : start + PAGE]]
    return {"total": len(rows), "offset": start, "rows": shown}


def search(run: Run, query: Mapping[str, str]) -> dict[str, Any]:
    """Goes on from `cursor` for a moment. So a search keeps no state, and ends when asking does."""
    selection, admits = _filters(query)
    rows, cursor, found = run.episodes.rows, _count(query, "cursor"), list[Row]()
    deadline = time.monotonic() + _SLICE_SECONDS
    while cursor < len(rows):
        row, cursor = rows[cursor], cursor + 1
        if admits(row) and may_read(run, row) and selection.finds_text(run.root, row):
            found.append(row)
        if len(found) == _SLICE_MATCHES or time.monotonic() > deadline:
            break
    return {"rows": [row_json(row) for row in found], "cursor": cursor, "of": len(rows)}


def _filters(query: Mapping[str, str]) -> tuple[Selection, Callable[[Row], bool]]:
    selection = Selection.parse(**{name: query.get(name) for name in _FILTERS})
    if cause := query.get("cause"):
        return selection, lambda row: cause_of(row) == cause and selection.admits(row)
    return selection, selection.admits


def _sorted(rows: list[Row], order: str) -> list[Row]:
    """`-` reverses. Those with no value come last either way."""
    if order == "-order":
        return rows[::-1]
    if not (key := _ORDERS.get(order.removeprefix("-"))):
        return rows
    known = sorted((row for row in rows if key(row) is not None), key=key, reverse="-" in order)
    return known + [row for row in rows if key(row) is None]


def _count(query: Mapping[str, str], name: str) -> int:
    typed = query.get(name, "0")
    if not (typed.isdecimal() and len(typed) < 16):
        raise InputError(f"{name}: should be a whole number")
    return int(typed)
