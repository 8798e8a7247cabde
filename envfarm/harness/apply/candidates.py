"""The stretches of the file that a hunk could be meant for."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from rapidfuzz.distance import Indel, Prefix

from envfarm.harness.apply.placement import HEAD, SIDES, TAIL, Hold, Placement, place
from envfarm.harness.apply.refusals import Budget
from envfarm.harness.apply.scoring import score
from envfarm.harness.apply.sketch import Hunk
from envfarm.harness.apply.source import Source

_NEIGHBOURS = 3
_FEW = 12


class Candidate(NamedTuple):
    score: float
    placement: Placement


def candidates(source: Source, hunk: Hunk, budget: Budget) -> list[Candidate]:
    """The best comes first."""
    spans = sorted(set(_spans(source, hunk, budget)))
    placements = (place(source, hunk, start, end, budget) for start, end in spans)
    scored = [
        Candidate(score(source, one, budget), one) for one in placements if not _only_trims(one)
    ]
    return sorted(scored, key=lambda candidate: -candidate.score)


def _only_trims(placement: Placement) -> bool:
    """A heading, or a sketch with no marker, never means that all past its ends should go."""
    gaps, holds = placement.gaps, placement.holds
    trims = any(holds[side] is Hold.EDGE and not gaps[side].new for side in SIDES)
    return trims and not (any(placement.hunk.marked) and any(gap.new for gap in gaps))


def _spans(source: Source, hunk: Hunk, budget: Budget) -> Iterator[tuple[int, int]]:
    keys, size, total = hunk.keys, len(hunk.keys), len(source)
    places = {n: source.places[key] for n, key in enumerate(keys) if key and key in source.places}
    firsts, lasts = (places.get(n) or source.namesakes(keys[n]) for n in (0, size - 1))
    top, bottom = [0] * (not hunk.marked[HEAD]), [total] * (not hunk.marked[TAIL])
    yield from ((edge, edge) for edge in top + bottom)
    if len(firsts) * len(lasts) <= _FEW:
        yield from ((first, last + 1) for first, last in product(firsts, lasts) if first <= last)
    yield from product(top, (last + 1 for last in lasts[:_NEIGHBOURS]))
    yield from product(firsts[-_NEIGHBOURS:], bottom)
    reach = 2 * size + 20
    budget.spend((len(firsts) + len(lasts)) * 2)
    seeds = {
        *_seeds(places | {0: firsts, size - 1: lasts}),
        *((0, number) for number in _longest_runs(source, keys[:_FEW], firsts, 1)),
        *((size - 1, number) for number in _longest_runs(source, keys[::-1][:_FEW], lasts, -1)),
    }
    for offset, number in seeds:
        budget.spend(100 + 4 * size + size * size // 30)
        above = source.keys[max(number - reach, 0) : number][::-1]
        below = source.keys[number + 1 : number + reach]
        starts = [number - lines for lines in _reaches(above, keys[:offset][::-1])]
        ends = [number + lines for lines in _reaches(below, keys[offset + 1 :])]
        if offset:
            starts += _near(firsts, 0, number, [number, number - offset])
        if offset < size - 1:
            ends += _near(lasts, number + 1, total, [number, number + size - 1 - offset])
        starts += top * (number < reach)
        pasts = [end + 1 for end in ends] + bottom * (total - number < reach)
        yield from product(set(starts), set(pasts))


def _seeds(places: dict[int, list[int]]) -> Iterator[tuple[int, int]]:
    """The hunk's outermost and rarest known lines, each with a line of the file that it may be."""
    counts = {offset: len(numbers) for offset, numbers in sorted(places.items()) if numbers}
    if known := list(counts):
        rarest = {min(part, key=counts.__getitem__) for part in (known[:3], known[-3:], known)}
        most = max(_FEW, 3 * min(counts.values()))
        for offset in {known[0], known[-1], *rarest}:
            if counts[offset] <= most:
                yield from ((offset, number) for number in places[offset])


def _longest_runs(source: Source, keys: list[str], numbers: list[int], step: int) -> list[int]:
    """Common lines can be rare together: the few places from which most of `keys` follow."""
    for count, key in enumerate(keys):
        if len(numbers) <= _NEIGHBOURS:
            break
        ahead = ((number, number + count * step) for number in numbers)
        if not (longer := [n for n, at in ahead if source.keys[at : at + 1] == [key]]):
            break
        numbers = longer
    return numbers if len(numbers) <= _FEW else []


def _near(numbers: Sequence[int], low: int, high: int, targets: Sequence[int]) -> list[int]:
    """Of the numbers from `low` up to `high`, a few on each side of each target."""
    first, past = bisect_left(numbers, low), bisect_left(numbers, high)
    near: list[int] = []
    for target in targets:
        middle = bisect_left(numbers, target, first, past)
        near += numbers[max(first, middle - _NEIGHBOURS) : min(past, middle + _NEIGHBOURS)]
    return near


def _reaches(old: list[str], new: list[str]) -> list[int]:
    """How far into `old` the unchanged lines could go, if `new` ends in new ones."""
    blocks = [block for block in Indel.opcodes(old, new).as_matching_blocks() if block.size]
    reaches = [Prefix.similarity(old, new), *(block.a + block.size for block in blocks[-2:])]
    return [_less_blanks(old, reach) for reach in reaches]


def _less_blanks(keys: list[str], count: int) -> int:
    while count and not keys[count - 1]:
        count -= 1
    return count
