"""Reads an apply model's merged file as a choice of placements, and takes nothing else from it.

So the model decides where the sketch's lines go, but none of its text reaches the file.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import not_

from envfarm.harness.apply.candidates import Candidate, candidates
from envfarm.harness.apply.changes import Merged, carry_out
from envfarm.harness.apply.choosing import MARGIN
from envfarm.harness.apply.ends import are_alike
from envfarm.harness.apply.placement import HEAD, SIDES, TAIL, Hold, Placement, place
from envfarm.harness.apply.refusals import Budget, Refusal
from envfarm.harness.apply.scoring import score
from envfarm.harness.apply.sketch import Hunk, parse, unfenced
from envfarm.harness.apply.source import Source, indent

_SLACK = 6.0
_MOST_BLANKS = 4

Position = tuple[int, int]
"""How many lines of the file and of the answer are accounted for, not counting blank ones."""


def verify(path: str, data: bytes, sketch: str, answer: str) -> Merged:
    """The answer must be the file, with each hunk in the place of a stretch within its reach."""
    source, budget = Source(data), Budget()
    numbers = [number for number, key in enumerate(source.keys) if key]
    answered = [line.rstrip() for line in unfenced(answer, path)]
    new = list(filter(None, answered))
    reader = _Reader(source, numbers, [source.keys[n] for n in numbers], new, budget)
    readings: dict[Position, list[Candidate]] = {(0, 0): []}
    for hunk in parse(sketch, source, path):
        readings = reader.advance(readings, hunk)
    budget.spend(len(readings) * len(new) // 10)
    whole = [chosen for (a, b), chosen in readings.items() if reader.old[a:] == new[b:]]
    if not whole:
        raise Refusal("its answer is not the file with just the sketch's changes.")
    placements = [one.placement for one in max(whole, key=_total)]
    return carry_out(path, source, _spaced(source, placements, answered, budget) or placements)


def _spaced(
    source: Source, placements: Sequence[Placement], answered: list[str], budget: Budget
) -> list[Placement] | None:
    """With the answer's blank lines at loose ends, if it has all the other blank lines right."""
    spaced, done, at = [], 0, 0
    for one in placements:
        start, end, lines = max(one.start, done), max(one.end, done), one.hunk.lines
        if one.holds[HEAD] is Hold.LOOSE:
            start -= _blanks(source.keys[done:start][::-1])
            lines = [""] * _blanks(answered[at + start - done :]) + [*lines]
        kept = source.keys[done:start]
        if one.holds[TAIL] is Hold.LOOSE:
            end += _blanks(source.keys[end:])
            lines = [*lines] + [""] * _blanks(answered[at + len(kept) + len(lines) :])
        hunk = replace(one.hunk, lines=lines, blanks=(0, 0))
        budget.spend(len(answered) // 20)
        if answered[at : at + len(kept) + len(lines)] != kept + hunk.keys:
            return None
        spaced.append(place(source, hunk, start, end, budget))
        done, at = end, at + len(kept) + len(lines)
    return spaced


def _blanks(keys: Sequence[str]) -> int:
    return len(list(takewhile(not_, keys[:_MOST_BLANKS])))


@dataclass(frozen=True)
class _Reader:
    source: Source
    numbers: Sequence[int]
    """Of each line of `old`, in the file."""
    old: list[str]
    new: list[str]
    budget: Budget

    def advance(
        self, readings: dict[Position, list[Candidate]], hunk: Hunk
    ) -> dict[Position, list[Candidate]]:
        """The best reading that gets to each position past this hunk."""
        rivals, keys = candidates(self.source, hunk, self.budget), [*filter(None, hunk.keys)]
        further: dict[Position, list[Candidate]] = {}
        for position, chosen in readings.items():
            for first, at in self._find(keys, *position):
                for past, one in self._placements(hunk, first, len(keys), rivals):
                    self.budget.spend(len(chosen))
                    end, longer = (past, at + len(keys)), [*chosen, one]
                    further[end] = max(longer, further.get(end, longer), key=_total)
        return further

    def _find(self, keys: list[str], a: int, b: int) -> Iterator[Position]:
        """Where the answer has these lines, with only the file's own before them."""
        while b < len(self.new):
            self.budget.spend(1 + len(keys) // 20)
            if self.new[b : b + len(keys)] == keys:
                yield a, b
            if self.old[a : a + 1] != self.new[b : b + 1]:
                return
            a, b = a + 1, b + 1

    def _placements(
        self, hunk: Hunk, first: int, size: int, rivals: Sequence[Candidate]
    ) -> Iterator[tuple[int, Candidate]]:
        numbers, rival_ends = self.numbers, {rival.placement.end for rival in rivals}
        self.budget.spend(len(numbers) // 5)
        for past in range(first, len(numbers) + 1):
            end = numbers[past - 1] + 1 if past else 0
            if past - first > 3 * size and end not in rival_ends:
                continue
            start = numbers[first] if past > first else end
            placement = place(self.source, hunk, start, end, self.budget)
            one = Candidate(score(self.source, placement, self.budget), placement)
            # The model may overrule the scores, but less so to remove more than it adds.
            slack = MARGIN if past - first > size and _is_held(placement) else _SLACK
            is_likely = not rivals or one.score >= rivals[0].score - slack
            if is_likely and all(self._is_in_reach(placement, side) for side in SIDES):
                yield past, one

    def _is_in_reach(self, placement: Placement, side: int) -> bool:
        """At an end that nothing holds, lines go only for new ones, and from the same block."""
        if placement.holds[side] in (Hold.CONTEXT, Hold.NAME):
            return True
        _, _, old, new = placement.gaps[side]
        if not old:
            return True
        if not new or min(map(indent, old)) < min(map(indent, new)):
            return False
        if len(old) <= len(new) and Hold.CONTEXT in placement.holds:
            return True
        return are_alike(old, new, self.budget) and len(old) < 2 * len(new)


def _is_held(placement: Placement) -> bool:
    return Hold.LOOSE not in placement.holds


def _total(chosen: Sequence[Candidate]) -> float:
    return sum(one.score for one in chosen)
