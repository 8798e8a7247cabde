"""The stretches of the file that a hunk could be meant for."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from rapidfuzz.distance import Indel

from envfarm.harness.apply.refusals import Budget
from envfarm.harness.apply.scoring import Placement, place
from envfarm.harness.apply.sketch import Hunk
from envfarm.harness.apply.source import Source

_NEIGHBOURS = 3
_FEW = 12


def candidates(source: Source, hunk: Hunk, budget: Budget) -> list[Placement]:
    """The best comes first."""
    spans = sorted(set(_spans(source, hunk, budget)))
    placements = [place(source, hunk, start, end, budget) for start, end in spans if start <= end]
    return sorted(placements, key=lambda placement: -placement.score)


def _spans(source: Source, hunk: Hunk, budget: Budget) -> Iterator[tuple[int, int]]:
    keys, size = hunk.keys, len(hunk.keys)
    starts = source.places.get(keys[0], [])
    ends = [number + 1 for number in source.places.get(keys[-1], [])]
    top = [] if hunk.marked[0] else [0]
    bottom = [] if hunk.marked[1] else [len(source)]
    budget.spend(size + len(ends) // 10)
    yield from ((edge, edge) for edge in top + bottom)
    for offset, number in _seeds(source, hunk, budget):
        budget.spend(50 + 2 * size + size * size // 30)
        held_starts = _near(starts, number - offset, 0, number)
        held_ends = _near(ends, number + size - offset, number + 1, len(source))
        reach = 2 * size + 20
        loose_starts = [
            number - n
            for n in _reaches(
                source.keys[max(number - reach, 0) : number][::-1], keys[:offset][::-1]
            )
        ]
        loose_ends = [
            number + 1 + n
            for n in _reaches(source.keys[number + 1 : number + reach], keys[offset + 1 :])
        ]
        for start in held_starts + loose_starts + top * (number < reach):
            for end in held_ends + loose_ends + bottom * (len(source) - number < reach):
                yield start, end
    if len(starts) * len(ends) <= _FEW:
        yield from ((start, end) for start in starts for end in ends if start < end)


def _seeds(source: Source, hunk: Hunk, budget: Budget) -> set[tuple[int, int]]:
    """Lines of the hunk, each with a line of the file that it could be."""
    keys, last = hunk.keys, len(hunk.keys) - 1
    known = [offset for offset, key in enumerate(keys) if key and key in source.places]
    if not known:
        return set()

    def count(offset: int) -> int:
        return len(source.places[keys[offset]])

    rarest = {min(part, key=count) for part in (known[:3], known[-3:], known)}
    ends = {0, last}.intersection(known)
    most = max(_FEW, min(map(count, known)))
    chosen = {offset for offset in rarest | ends if count(offset) <= most}
    budget.spend(sum(map(count, chosen)))
    return {(offset, number) for offset in chosen for number in source.places[keys[offset]]}


def _near(numbers: Sequence[int], wanted: int, low: int, high: int) -> list[int]:
    """Those from `low` to `high` that are nearest to `wanted`, and the first and last if few."""
    first, past = bisect_left(numbers, low), bisect_left(numbers, high + 1)
    middle = bisect_left(numbers, wanted, first, past)
    return list(numbers[max(first, middle - _NEIGHBOURS) : min(past, middle + _NEIGHBOURS)])


def _reaches(old: list[str], new: list[str]) -> list[int]:
    """How far into `old` the unchanged lines could go, if `new` ends in new ones."""
    blocks = [block for block in Indel.opcodes(old, new).as_matching_blocks() if block.size]
    run = blocks[0].size if blocks and blocks[0].a == blocks[0].b == 0 else 0
    reaches = [run, *(block.a + block.size for block in blocks[-2:])]
    return [_less_blanks(old, reach) for reach in reaches]


def _less_blanks(keys: list[str], count: int) -> int:
    while count and not keys[count - 1]:
        count -= 1
    return count
