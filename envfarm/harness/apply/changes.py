"""Turns placements into the file's new bytes, with the checks that hold whoever chose them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from envfarm.harness.apply.markers import is_marker, may_be_marker
from envfarm.harness.apply.placement import HEAD, SIDES, TAIL, Gap, Hold, Placement
from envfarm.harness.apply.refusals import Refusal, cite
from envfarm.harness.apply.sketch import Hunk
from envfarm.harness.apply.source import Change, Source, definitions, indent, lead
from envfarm.harness.apply.syntax import check_syntax

_MOST_LOST_WITH_NO_MARKER = 5
_SLIVER_LINES, _SLIVER_SHARE = 4, 20


@dataclass(frozen=True)
class Merged:
    source: Source
    placements: Sequence[Placement]
    changes: Sequence[Change]
    data: bytes


def carry_out(path: str, source: Source, placements: Sequence[Placement]) -> Merged:
    for placement in placements:
        _check_for_lost_markers(placement)
    _check_for_trimming(source, placements)
    changes = [change for one in placements for change in _changes(source, one)]
    changes = [change for change in changes if change.lines or change.start < change.end]
    if (data := source.changed(changes)) == source.data:
        raise Refusal(
            "the sketch changes nothing. To delete lines, show those before and after them with"
            " no marker between. At the file's start or end, use edit_file."
        )
    check_syntax(path, source.data, data)
    return Merged(source, placements, changes, data)


def _changes(source: Source, placement: Placement) -> Iterator[Change]:
    hunk, start, end = placement.hunk, placement.start, placement.end
    changes = [
        Change(old.start, old.stop, hunk.lines[new.start : new.stop])
        for old, new, _, _ in placement.gaps
    ]
    respaced = _respaced(source, placement)
    if not changes or any(change.lines[0] != change.lines[0].rstrip() for change in respaced):
        changes = sorted(changes + respaced, key=lambda change: change[:2])
    yield Change(start, start, [""] * _blanks(source, placement, HEAD))
    yield from changes
    yield Change(end, end, [""] * _blanks(source, placement, TAIL))


def _respaced(source: Source, placement: Placement) -> list[Change]:
    """Lines that differ only in trailing spaces. Mostly, the model has just not copied those."""
    changed = {number for gap in placement.gaps for number in gap.old_range}
    added = {offset for gap in placement.gaps for offset in gap.new_range}
    old = [number for number in range(placement.start, placement.end) if number not in changed]
    new = [line for offset, line in enumerate(placement.hunk.lines) if offset not in added]
    pairs = zip(old, new, strict=True)
    return [Change(n, n + 1, [line]) for n, line in pairs if line != source.lines[n]]


def _blanks(source: Source, placement: Placement, side: int) -> int:
    """How many of the sketch's blank lines past this end of a hunk are content."""
    shown, hold = placement.hunk.blanks[side], placement.holds[side]
    if hold in (Hold.CONTEXT, Hold.NAME):
        return 0
    if hold is Hold.EDGE:
        old = placement.gaps[side].old_range[:: side or 1]
        return min(shown, len(list(takewhile(lambda number: not source.keys[number], old))))
    is_apart = placement.start == placement.end or any(map(lead, placement.gaps[side].new))
    if is_apart and placement.is_set_off(side):
        return shown if any(placement.beyond(source, side, 1)) else 0
    return 0


def _check_for_lost_markers(placement: Placement) -> None:
    for gap in placement.gaps:
        if line := _possible_marker(placement.hunk, gap):
            raise Refusal(
                f"{cite(line)} may stand for existing code, or may be text. Write a marker as a"
                " comment `... existing code ...` on a line of its own. For text, use edit_file."
            )
    lost = sum(len(gap.old) - len(gap.new) for gap in placement.gaps)
    if not any(placement.hunk.marked) and lost > _MOST_LOST_WITH_NO_MARKER:
        raise Refusal(
            f"the sketch has no marker, and would make the file {lost} lines shorter. Put a comment"
            " `... existing code ...` wherever lines stay. To replace it all, use write_file."
        )


def _possible_marker(hunk: Hunk, gap: Gap) -> str | None:
    """A line that was taken as text, though it may stand for lines of the file."""
    if [key.strip() for key in gap.old] in ([], ["pass"]):
        outermost = (hunk.keys[side] for side in SIDES if not hunk.marked[side])
        return next((key for key in outermost if key in gap.new and _is_doubtful(key)), None)
    loses_lines = len(gap.old) > len(gap.new)
    if loses_lines:
        around = hunk.keys[max(gap.new_range.start - 1, 0) : gap.new_range.stop + 1]
        if line := next((key for key in around if is_marker(key) and key.strip() != "..."), None):
            return line
    if loses_lines or not any(map(may_be_marker, gap.old)):
        return next(filter(may_be_marker, gap.new), None)
    return None


def _is_doubtful(key: str) -> bool:
    is_a_stub = key.strip() == "..." or key.endswith(": ...")
    return may_be_marker(key) and not is_a_stub


def _check_for_trimming(source: Source, placements: Sequence[Placement]) -> None:
    """Past an end with no marker, the file is kept. Refuses if it may be meant to go instead."""
    for side, verb in zip(SIDES, ("start", "end"), strict=True):
        one = placements[side]
        beyond = [] if one.hunk.marked[side] else one.beyond(source, side, len(source))
        left = len(beyond) - beyond.count("")
        is_a_sliver = left <= min(_SLIVER_LINES, len(source) // _SLIVER_SHARE)
        is_a_sliver &= not (side == HEAD and definitions(one.hunk.keys[:1]))
        is_pointless = not (one.gaps or len(placements) == 1 or _is_a_heading(placements, side))
        if left and (is_a_sliver or is_pointless):
            raise Refusal(
                f"the sketch seems to {verb} the file at {cite(one.hunk.lines[side])}. To keep"
                f" the rest, {verb} it with a marker. To delete the rest, use edit_file."
            )


def _is_a_heading(placements: Sequence[Placement], side: int) -> bool:
    first, second = (indent(one.hunk.keys[0]) for one in placements[:2])
    return side == HEAD and first < second
