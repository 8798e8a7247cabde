"""A hunk laid over one stretch of the file: what differs, and what holds each of its ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from rapidfuzz.distance import Indel

from envfarm.harness.apply.refusals import Budget
from envfarm.harness.apply.sketch import Hunk
from envfarm.harness.apply.source import LEAD, Source, indent, lead

HEAD, TAIL = SIDES = (0, -1)


class Hold(Enum):
    CONTEXT = auto()
    """The hunk's outermost line is a line of the file."""
    NAME = auto()
    """It defines the same name as one does, or both return."""
    EDGE = auto()
    """The sketch ends here, and so does the file."""
    LOOSE = auto()


class Gap(NamedTuple):
    """Lines of the file and the lines of the hunk that take their place, each less blank ones."""

    old_range: range
    new_range: range
    old: list[str]
    new: list[str]


@dataclass(frozen=True)
class Placement:
    hunk: Hunk
    start: int
    end: int
    gaps: Sequence[Gap]
    holds: Sequence[Hold]
    """By side."""

    def beyond(self, source: Source, side: int, count: int) -> list[str]:
        """The file's lines past this end, the nearest first."""
        if side == HEAD:
            return source.keys[max(self.start - count, 0) : self.start][::-1]
        return source.keys[self.end : self.end + count]

    def is_set_off(self, side: int) -> bool:
        """Whether a blank line parts the new lines at this end from the rest of the hunk."""
        new, keys = self.gaps[side].new_range, self.hunk.keys
        inner = new.stop if side == HEAD else new.start
        return len(new) == len(keys) or "" in keys[inner - 1 : inner + 1]


def place(source: Source, hunk: Hunk, start: int, end: int, budget: Budget) -> Placement:
    size = len(hunk.keys)
    budget.spend(30 + size + (end - start) * (1 + size // 100))
    gaps = _gaps(source, hunk, start, end)
    holds = [_hold(source, hunk, range(start, end), gaps, side) for side in SIDES]
    return Placement(hunk, start, end, gaps, holds)


def _gaps(source: Source, hunk: Hunk, start: int, end: int) -> list[Gap]:
    old, new = source.keys[start:end], hunk.keys
    # The last line is meant as context, so it must not pair with an earlier copy of itself.
    if len(old) > 1 and len(new) > 1 and old[-1] == new[-1]:
        old, new = old[:-1], new[:-1]
    gaps, a, b = [], 0, 0
    for block in Indel.opcodes(old, new).as_matching_blocks():
        if (block.a, block.b) != (a, b):
            filled = [list(filter(None, keys)) for keys in (old[a : block.a], new[b : block.b])]
            gaps.append(Gap(range(start + a, start + block.a), range(b, block.b), *filled))
        a, b = block.a + block.size, block.b + block.size
    return gaps


def _hold(source: Source, hunk: Hunk, span: range, gaps: Sequence[Gap], side: int) -> Hold:
    if not gaps:
        return Hold.CONTEXT
    gap = gaps[side]
    outermost = range(len(hunk.keys))[side]
    if outermost not in gap.new_range and span[side] not in gap.old_range:
        return Hold.CONTEXT
    if gap.old and gap.new and _has_the_same_name(gap, side):
        return Hold.NAME
    is_at_edge = span.start == 0 if side == HEAD else span.stop == len(source)
    return Hold.EDGE if is_at_edge and not hunk.marked[side] else Hold.LOOSE


def _has_the_same_name(gap: Gap, side: int) -> bool:
    found = LEAD.match(line := gap.new[side])
    if not found or found["imports"] or lead(gap.old[side]) != found[0]:
        return False
    is_one_block = min(map(indent, gap.old + gap.new)) == indent(line)
    if found["exit"]:
        return is_one_block and (side == TAIL or len(gap.old) == len(gap.new) == 1)
    return is_one_block and (side == HEAD or len(gap.old) <= len(gap.new))
