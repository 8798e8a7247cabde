"""How likely it is that a hunk was meant to replace a given stretch of the file."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from rapidfuzz.distance import Indel

from envfarm.harness.apply.refusals import Budget
from envfarm.harness.apply.sketch import Hunk
from envfarm.harness.apply.source import Change, Source, indent

_COMPARED_CHARS = 1000
_WORD = re.compile(r"\w+|\S")


class Evidence(NamedTuple):
    context: float = 0
    """How rare the unchanged lines at the two ends are."""
    kept: float = 0
    """The same for those between changes."""
    likeness: float = 0
    """Of the new lines to those that they replace."""
    removes: float = 0
    removed: float = 0
    """The logarithm of how many lines go with nothing like them in their place."""
    changes: float = 0
    idle: float = 0
    unbalanced: float = 0
    """It opens or closes other brackets than the lines that it replaces."""
    escapes: float = 0
    """It removes a line from outside the block that it shows."""
    loose_ends: float = 0
    """Ends with neither an unchanged line nor the file's own end to hold them."""
    unmarked_ends: float = 0
    """Ends of the sketch where the file goes on, though no marker says so."""
    trimmed: float = 0
    """Lines that go from an end of the file, with nothing like them in their place."""


WEIGHTS = Evidence(
    context=2.0,
    kept=1.0,
    likeness=4.0,
    removes=-1.0,
    removed=-2.0,
    changes=-0.5,
    idle=-3.0,
    unbalanced=-4.0,
    escapes=-3.0,
    loose_ends=-5.0,
    unmarked_ends=-3.0,
    trimmed=-1.5,
)


@dataclass(frozen=True)
class Placement:
    hunk: Hunk
    start: int
    end: int
    changes: Sequence[Change]
    loose: tuple[bool, bool]
    evidence: Evidence
    score: float
    """A difference between two scores is roughly the logarithm of their odds."""


def place(source: Source, hunk: Hunk, start: int, end: int, budget: Budget) -> Placement:
    old, new = source.keys[start:end], hunk.keys
    budget.spend(40 + 2 * len(new) + len(old) + len(old) * len(new) // 100)
    gaps = list(_gaps(old, new))
    changes = [Change(start + a, start + b, hunk.lines[c:d]) for a, b, c, d in gaps]
    head, tail = (gaps[0][2], len(new) - gaps[-1][3]) if gaps else (len(new), 0)
    ends = [(start == 0, old[:1] == new[:1], 0), (end == len(source), old[-1:] == new[-1:], -1)]
    loose, unmarked, trimmed, likeness, removed = [], 0, 0.0, 0.0, 0.0
    unlike = []
    for a, b, c, d in gaps:
        budget.spend(20 + 10 * min(b - a, d - c, 20))
        alike = _likeness(old[a:b], new[c:d])
        count = sum(map(bool, old[a:b]))
        likeness += alike * math.sqrt(min(count, d - c))
        unlike.append(count - alike * min(count, d - c))
    removed = sum(unlike)
    for (at_edge, is_held, side), is_marked in zip(ends, hunk.marked, strict=True):
        loose.append(not is_held and (is_marked or not at_edge))
        unmarked += not (is_marked or at_edge)
        trimmed += 0 if is_held or not gaps else unlike[side]
    between = (new[before[3] : after[2]] for before, after in pairwise(gaps))
    gone = [key for a, b, _, _ in gaps for key in old[a:b] if key]
    evidence = Evidence(
        context=_rarity(source, new[:head]) + _rarity(source, new[len(new) - tail :]),
        kept=sum(_rarity(source, keys) for keys in between),
        likeness=likeness,
        removes=bool(gone),
        removed=math.log1p(removed),
        changes=len(gaps),
        idle=not gaps,
        unbalanced=_depth(old, budget) != _depth(new, budget),
        escapes=bool(gone) and min(map(indent, gone)) < min(map(indent, filter(None, new))),
        loose_ends=sum(loose),
        unmarked_ends=unmarked,
        trimmed=trimmed,
    )
    return Placement(hunk, start, end, changes, (loose[0], loose[1]), evidence, weigh(evidence))


def weigh(evidence: Evidence) -> float:
    return sum(weight * amount for weight, amount in zip(WEIGHTS, evidence, strict=True))


def _gaps(old: list[str], new: list[str]) -> Iterator[tuple[int, int, int, int]]:
    """Each range of `old` that differs, with the range of `new` that it becomes."""
    in_old = in_new = 0
    for block in Indel.opcodes(old, new).as_matching_blocks():
        if (block.a, block.b) != (in_old, in_new):
            yield in_old, block.a, in_new, block.b
        in_old, in_new = block.a + block.size, block.b + block.size


def _rarity(source: Source, keys: Sequence[str]) -> float:
    """It grows ever more slowly, as new code is often a copy of several old lines."""
    return math.sqrt(sum(_line_rarity(source, key) for key in keys))


def _line_rarity(source: Source, key: str) -> float:
    if not key:
        return 0.2
    return min(len(key.lstrip()) / 2 + 1, 6) / math.sqrt(len(source.places.get(key, key)))


def _likeness(old: Sequence[str], new: Sequence[str]) -> float:
    if not (old and new):
        return 0
    a, b = (_WORD.findall(" ".join(side)[:_COMPARED_CHARS]) for side in (old, new))
    return Indel.normalized_similarity(a, b) ** 2


def _depth(keys: Sequence[str], budget: Budget) -> int:
    text = "".join(keys)
    budget.spend(len(text) // 100)
    return sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))
