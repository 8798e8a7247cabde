"""How likely it is that a placement is the one that was meant."""

import math
import re
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

from rapidfuzz.distance import LCSseq

from envfarm.harness.apply.placement import HEAD, SIDES, TAIL, Hold, Placement, definitions
from envfarm.harness.apply.refusals import Budget
from envfarm.harness.apply.source import Source, indent

TELLING = 5.0
"""A line with more rarity than this is long, and the file has it once."""
_COMPARED_CHARS = 4000
_WORD = re.compile(r"\w+|\S")


class Evidence(NamedTuple):
    """Counts are logarithms, as new code is often a copy of many old lines."""

    context: float
    """How rare the unchanged lines at the two ends are."""
    copied: float
    """How rare the lines are that it adds, though the file has them elsewhere."""
    rare_lost: float
    """Lines that the file has once, and that go with nothing like them in their place."""
    idle: float
    """It changes nothing."""
    replaces: float
    """It both removes and adds lines."""
    likeness: float
    """Of the lines that it adds to those that it removes."""
    lost_words: float
    renames: float
    """It removes one definition and adds another, as a copy would that was laid over its model."""
    unbalanced: float
    """It is loose, and opens or closes other brackets than the lines that it stands for."""
    escapes: float
    """It removes a line from outside the block that it shows."""
    named_ends: float
    loose_ends: float
    unmarked_ends: float
    """Ends of the sketch where the file goes on, though no marker says so."""


# A logistic regression on the edits of the projects that docs/apply.md names.
WEIGHTS = Evidence(
    context=1.8,
    copied=-1.0,
    rare_lost=-0.5,
    idle=-3.6,
    replaces=-2.5,
    likeness=4.7,
    lost_words=-0.7,
    renames=-1.9,
    unbalanced=-3.7,
    escapes=-2.9,
    named_ends=2.0,
    loose_ends=-3.9,
    unmarked_ends=-3.6,
)


def score(source: Source, placement: Placement, budget: Budget) -> float:
    """The difference between two scores is roughly the logarithm of their odds."""
    return math.fsum(map(mul, WEIGHTS, weigh(source, placement, budget)))


def weigh(source: Source, placement: Placement, budget: Budget) -> Evidence:
    hunk, gaps, holds = placement.hunk, placement.gaps, placement.holds
    old, new = source.keys[placement.start : placement.end], hunk.keys
    budget.spend(40 + len(new) + (sum(map(len, old)) + sum(map(len, new))) // 100)
    removed = [key for gap in gaps for key in gap.old]
    added = [key for gap in gaps for key in gap.new]
    likeness, lost_words = compare(removed, added, budget)
    ends = (new[: gaps[HEAD].new_range.start], new[gaps[TAIL].new_range.stop :]) if gaps else [new]
    at_edge = (placement.start == 0, placement.end == len(source))
    budget.spend(len(removed) + len(added))
    old_names, new_names = definitions(removed), definitions(added)
    return Evidence(
        context=sum(math.log1p(sum(rarity(source, key) for key in keys)) for keys in ends),
        copied=math.log1p(sum(rarity(source, key) for key in added if key in source.places)),
        rare_lost=math.log1p(sum(rarity(source, key) > TELLING for key in removed))
        * (1 - likeness),
        idle=not gaps,
        replaces=bool(removed and added),
        likeness=likeness,
        lost_words=math.log1p(lost_words),
        renames=bool(old_names - new_names and new_names - old_names),
        unbalanced=Hold.LOOSE in holds and depth(old) != depth(new),
        escapes=bool(removed) and min(map(indent, removed)) < min(map(indent, filter(None, new))),
        named_ends=holds.count(Hold.NAME),
        loose_ends=holds.count(Hold.LOOSE),
        unmarked_ends=sum(not (hunk.marked[side] or at_edge[side]) for side in SIDES),
    )


def rarity(source: Source, key: str) -> float:
    """From 0.2 for a blank line to 6 for a long one that the file has once."""
    if not key:
        return 0.2
    return min(len(key.lstrip()) / 2 + 1, 6) / math.sqrt(len(source.places[key]))


def compare(old: Sequence[str], new: Sequence[str], budget: Budget) -> tuple[float, float]:
    """How alike they are, from 0 to 1, and about how many words of `old` are not in `new`."""
    texts = [" ".join(old), " ".join(new)]
    a, b = (_WORD.findall(text[:_COMPARED_CHARS]) for text in texts)
    budget.spend((len(a) + len(b)) // 3 + len(a) * len(b) // 5000)
    common, unread = LCSseq.similarity(a, b), max(len(texts[0]) - _COMPARED_CHARS, 0)
    return 2 * common / max(len(a) + len(b), 1), len(a) - common + unread / 5


def depth(keys: Sequence[str]) -> int:
    text = "".join(keys)
    return sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))
