"""Chooses a place for every hunk at once, and refuses if another choice is nearly as good."""

import math
from collections.abc import Sequence
from itertools import pairwise

from envfarm.harness.apply.refusals import Budget, Unsure, cite
from envfarm.harness.apply.scoring import Placement
from envfarm.harness.apply.sketch import Hunk
from envfarm.harness.apply.source import Source, indent

MARGIN = 2.0
_BEAM = 12.0
_DISTANCE, _INSIDE = -0.5, 4.0

Options = Sequence[Sequence[Placement]]


def choose(source: Source, options: Options, budget: Budget) -> list[Placement]:
    chosen = []
    for ranked in rank(source, options, budget):
        (best_total, best), *others = ranked
        for total, rival in others:
            if total > best_total - MARGIN and not _same_result(source, best, rival, budget):
                raise Unsure(
                    f"{describe(best.hunk)} fits both {_where(best)} and {_where(rival)} of the"
                    " file. Show more unchanged lines before and after the change."
                )
        chosen.append(best)
    if any(before.end > after.start for before, after in pairwise(chosen)):
        raise Unsure("the sketch's parts overlap. Join those that are close, with no marker.")
    return chosen


def rank(source: Source, options: Options, budget: Budget) -> list[list[tuple[float, Placement]]]:
    """Each hunk's placements, best first, by the score of the best whole merge that has them."""
    rows = [[one for one in row if one.score >= row[0].score - _BEAM] for row in options]
    links = []
    for row, following in pairwise(rows):
        budget.spend(2 * len(row) * len(following))
        links.append([_links(source, one, following, budget) for one in row])
    forward = [[one.score for one in rows[0]]]
    for row, table in zip(rows[1:], links, strict=True):
        columns = zip(row, zip(*table, strict=True), strict=True)
        forward.append([one.score + _best_sum(forward[-1], column) for one, column in columns])
        if max(forward[-1]) == -math.inf:
            raise Unsure(
                f"{describe(row[0].hunk)} fits {_where(row[0])}, which is not after the part"
                " before it. Keep the file's order, and show no line twice."
            )
    backward = [[0.0] * len(rows[-1])]
    for row, table in zip(rows[:0:-1], links[::-1], strict=True):
        onward = [one.score + rest for one, rest in zip(row, backward[-1], strict=True)]
        backward.append([_best_sum(onward, line) for line in table])
    return [
        sorted(zip(map(float.__add__, up_to, rest), row, strict=True), key=lambda pair: -pair[0])
        for row, up_to, rest in zip(rows, forward, backward[::-1], strict=True)
    ]


def describe(hunk: Hunk) -> str:
    return f"the part that starts at line {hunk.number} of the sketch, {cite(hunk.lines[0])},"


def _links(
    source: Source, before: Placement, following: Sequence[Placement], budget: Budget
) -> list[float]:
    """Changes come in clusters, and a heading that is shown alone says where the next one is."""
    inside = (
        block_end(source, before.end, indent(before.hunk.keys[-1]), budget)
        if not before.changes
        else 0
    )
    return [
        _DISTANCE * math.log(10 + after.start - before.end) + _INSIDE * (after.start < inside)
        if before.end <= after.start
        else -math.inf
        for after in following
    ]


def block_end(source: Source, start: int, depth: int, budget: Budget) -> int:
    """The first line from `start` on that is indented by `depth` or less."""
    keys = source.keys
    outside = (n for n in range(start, len(keys)) if keys[n] and indent(keys[n]) <= depth)
    end = next(outside, len(keys))
    budget.spend(end - start)
    return end


def _best_sum(first: Sequence[float], second: Sequence[float]) -> float:
    return max(a + b for a, b in zip(first, second, strict=True))


def _same_result(source: Source, one: Placement, other: Placement, budget: Budget) -> bool:
    low, high = min(one.start, other.start), max(one.end, other.end)
    budget.spend(10 + (high - low) // 10)
    first, second = (
        source.keys[low : it.start] + it.hunk.keys + source.keys[it.end : high]
        for it in (one, other)
    )
    return first == second


def _where(placement: Placement) -> str:
    start, end = placement.start, placement.end
    if end - start > 1:
        return f"lines {start + 1}-{end}"
    return f"line {end}" if end > start else "the end" if start else "the start"
