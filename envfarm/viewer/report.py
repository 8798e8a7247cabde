"""Writes a run as one HTML file, of a size that a browser opens at once."""

import os
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from envfarm.errors import InputError
from envfarm.inputs import unreadable
from envfarm.runs.disk import draft_of
from envfarm.runs.rows import RUN
from envfarm.viewer.causes import by_cause
from envfarm.viewer.curves import curves
from envfarm.viewer.document import document, to_json
from envfarm.viewer.overview import comparison, flagged, jumped, overview, state
from envfarm.viewer.row import Row, row_json
from envfarm.viewer.run import Run
from envfarm.viewer.transcript import transcript

MOST_ROWS = 20_000
MOST_TRANSCRIPT_BYTES = 24 << 20

_MOST_CHARS = 20_000
_FIRST_FLAGGED = 200
_ROWS_A_CAUSE = 3
# So many transcripts in a row that do not fit mean that the room is as good as gone.
_MOST_MISFITS = 20


def write_report(runs: list[Run], path: Path) -> list[str]:
    """Says what it left out. Two runs share the room."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"--html: {path}: is a folder or a device, and not a file")
    target = Path(os.path.realpath(path))
    is_in_a_run = any(os.path.exists(folder / RUN) for folder in target.parents)
    if is_in_a_run and target.suffix.lower() != ".html":
        raise InputError(f"--html: {path}: is inside a run, so its name must end in .html")
    parts = [_part(run, len(runs)) for run in runs]
    report = {"runs": parts, "comparison": comparison(*runs) if len(runs) == 2 else None}
    try:
        # If a file is in the way, the write says so more plainly.
        with suppress(FileExistsError):
            target.parent.mkdir(parents=True)
        draft_of(target).write_text(document(to_json(report)).html, "utf-8")
        draft_of(target).replace(target)
    except OSError as error:
        with suppress(OSError):
            draft_of(target).unlink()
        raise unreadable(f"--html: {path}", error) from None
    return [
        f"{run.path}: {note}" for run, p in zip(runs, parts, strict=True) if (note := p["left_out"])
    ]


def _part(run: Run, sharers: int) -> dict[str, Any]:
    chosen: list[Row] = []
    for group in _by_interest(run):
        if len(chosen) + len(group) <= MOST_ROWS // sharers:
            chosen += group
    transcripts, dropped = _transcripts(run, chosen, MOST_TRANSCRIPT_BYTES // sharers)
    kept, total = set(map(id, chosen)), len(run.episodes.rows)
    note = (
        f"The report lists {len(chosen):,} of {total:,} episodes, and leaves out the transcripts of"
        f" {dropped:,} of those. What is worth a look came first. The figures cover the whole run."
    )
    return {
        "state": state(run),
        "overview": run.derived(overview),
        "metrics": curves(run),
        "rows": [row_json(row) for row in run.episodes.rows if id(row) in kept],
        "transcripts": list(transcripts.items()),
        "left_out": note if dropped or len(chosen) < total else None,
    }


def _transcripts(run: Run, rows: list[Row], room: int) -> tuple[dict[str, Any], int]:
    kept: dict[str, Any] = {}
    misfits = 0
    # In large groups, the rollouts beside the flagged ones could take all the room.
    first = [row for row in rows if row.flags][:_FIRST_FLAGGED]
    for row in {row.id: row for row in first + rows}.values():
        shown = transcript(run, row, _MOST_CHARS)
        if (size := len(to_json(shown))) <= room:
            kept[row.id], room, misfits = shown, room - size, 0
        elif (misfits := misfits + 1) == _MOST_MISFITS:
            break
    return kept, sum(row.id not in kept for row in rows)


def _by_interest(run: Run) -> Iterator[list[Row]]:
    """Whole groups: each kind of sign in turn, the newest first, then a fair sample of the rest."""
    groups = run.groups()
    errors = [rows[-_ROWS_A_CAUSE:] for rows in by_cause(run.episodes.rows).values()]
    signs = [rows[::-1] for rows in run.derived(flagged).values()]
    signs += [_around_jumps(run), list(chain.from_iterable(errors))]
    names = [list(dict.fromkeys(row.group for row in rows)) for rows in signs]
    first = [name for turn in zip_longest(*names) for name in turn if name is not None]
    rest = random.Random(0).sample(list(groups), len(groups))
    return (groups[name] for name in dict.fromkeys(first + rest))


def _around_jumps(run: Run) -> list[Row]:
    """The episodes of the step of each jump, and of the task's step before that."""
    tasks = defaultdict(list)
    for row in run.episodes.rows:
        tasks[row.task, row.phase].append(row)
    found = []
    for jump in run.derived(jumped):
        rows = tasks[jump.task, jump.phase]
        before = max(row.step for row in rows if row.step is not None and row.step < jump.step)
        found += [row for row in rows if row.step in (before, jump.step)]
    return found
