"""The merge that needs no model: a pure function of the file and the sketch."""

from collections.abc import Sequence
from dataclasses import dataclass

from envfarm.harness.apply.candidates import candidates
from envfarm.harness.apply.choosing import choose, describe
from envfarm.harness.apply.markers import may_be_marker
from envfarm.harness.apply.refusals import Budget, Refusal, Unsure, cite
from envfarm.harness.apply.scoring import Placement
from envfarm.harness.apply.sketch import parse
from envfarm.harness.apply.source import Change, Source
from envfarm.harness.apply.syntax import check_syntax


@dataclass(frozen=True)
class Merged:
    source: Source
    changes: Sequence[Change]
    data: bytes


def merge(path: str, data: bytes, sketch: str) -> Merged:
    """Raises `Refusal`, or `Unsure` if an apply model could help."""
    source, budget = Source(data), Budget()
    hunks = parse(sketch, source, path)
    options = [candidates(source, hunk, budget) for hunk in hunks]
    for hunk, row in zip(hunks, options, strict=True):
        if not row:
            raise Unsure(
                f"{describe(hunk)} has no line of the file. Show unchanged lines around it."
            )
    placements = choose(source, options, budget)
    for one in placements:
        if any(one.loose) or one.evidence.trimmed > 1 or (one.start == one.end):
            raise Unsure(f"{describe(one.hunk)} must start and end with an unchanged line.")
    return carry_out(path, source, placements)


def carry_out(path: str, source: Source, placements: Sequence[Placement]) -> Merged:
    changes = [change for placement in placements for change in placement.changes]
    for change in changes:
        for line in change.lines:
            if change.end > change.start and may_be_marker(line):
                raise Refusal(f"{cite(line)} could be a marker or new text. Use edit_file.")
    if (
        placements[0].hunk.marked == (False, False)
        and sum(c.end - c.start - len(c.lines) for c in changes) > 5
    ):
        raise Refusal("the sketch has no marker, and would remove lines. Add markers.")
    if (merged := source.changed(changes)) == source.data:
        raise Refusal("the sketch changes nothing.")
    check_syntax(path, source.data, merged)
    return Merged(source, changes, merged)
