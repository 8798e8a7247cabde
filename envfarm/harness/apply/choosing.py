"""Chooses a place for every hunk at once, and refuses if another choice is nearly as good."""

import math
from collections.abc import Sequence
from itertools import pairwise
from operator import add

from envfarm.harness.apply.candidates import Candidate
from envfarm.harness.apply.placement import HEAD, TAIL, Hold, Placement
from envfarm.harness.apply.refusals import Budget, Unsure
from envfarm.harness.apply.scoring import depth
from envfarm.harness.apply.source import Source, indent

MARGIN = 1.75
_BEAM = 10.0
_UNDER_A_HEADING = 3.0

Row = Sequence[Candidate]


def choose(source: Source, rows: Sequence[Row], budget: Budget) -> list[Placement]:
    """`rows` has each hunk's candidates, best first."""
    chosen = []
    for best, *rivals in _in_context(source, rows, budget):
        for score, rival in rivals:
            if score > best.score - MARGIN and _differ(source, best.placement, rival, budget):
                raise Unsure(
                    f"{rival.hunk} fits both {_where(best.placement)} and {_where(rival)} of the"
                    " file. Show more unchanged lines before and after the change."
                )
        chosen.append(best.placement)
    for before, after in pairwise(chosen):
        is_held = Hold.LOOSE not in (before.holds[TAIL], after.holds[HEAD])
        if before.end > after.start or (before.end == after.start and not is_held):
            raise _out_of_order(after)
    return chosen


def _in_context(source: Source, rows: Sequence[Row], budget: Budget) -> list[Row]:
    """Each candidate with the score of the best whole merge that has it, best first."""
    rows = [[one for one in row if one.score >= row[0].score - _BEAM] for row in rows]
    links = [
        [_links(source, one.placement, following, budget) for one in row]
        for row, following in pairwise(rows)
    ]
    up_to = [[one.score for one in rows[0]]]
    for row, table in zip(rows[1:], links, strict=True):
        columns = zip(row, zip(*table, strict=True), strict=True)
        up_to.append([one.score + max(map(add, up_to[-1], column)) for one, column in columns])
        if max(up_to[-1]) == -math.inf:
            raise _out_of_order(row[0].placement)
    after = [[0.0] * len(rows[-1])]
    for row, table in zip(rows[:0:-1], links[::-1], strict=True):
        onward = [one.score + rest for one, rest in zip(row, after[-1], strict=True)]
        after.append([max(map(add, onward, line)) for line in table])
    totals = (
        [Candidate(a + b, one.placement) for one, a, b in zip(*parts, strict=True)]
        for parts in zip(rows, up_to, after[::-1], strict=True)
    )
    return [sorted(row, key=lambda candidate: -candidate.score) for row in totals]


def _links(source: Source, before: Placement, following: Row, budget: Budget) -> list[float]:
    """A heading that is shown alone says where the next one is."""
    budget.spend(2 * len(following))
    first = before.hunk.keys[0]
    is_a_heading = not before.gaps and depth([first]) >= 0
    under = source.block_end(before.end, indent(first), budget) if is_a_heading else 0
    starts = (after.placement.start for after in following)
    return [-math.inf if at < before.end else _UNDER_A_HEADING * (at < under) for at in starts]


def _differ(source: Source, one: Placement, other: Placement, budget: Budget) -> bool:
    low, high = min(one.start, other.start), max(one.end, other.end)
    budget.spend(10 + (high - low + len(one.hunk.keys)) // 10)
    first, second = (
        source.keys[low : it.start] + it.hunk.keys + source.keys[it.end : high]
        for it in (one, other)
    )
    return first != second


def _out_of_order(placement: Placement) -> Unsure:
    return Unsure(
        f"{placement.hunk} fits {_where(placement)} of the file, which is not after the part"
        " before it. Keep the file's order, and show no line twice."
    )


def _where(placement: Placement) -> str:
    start, end = placement.start, placement.end
    if end - start > 1:
        return f"lines {start + 1}-{end}"
    return f"line {end}" if end > start else "the end" if start else "the start"
