"""How likely it is that a placement is the one that was meant."""

from collections.abc import Sequence
from itertools import islice
from math import fsum, log1p, sqrt
from operator import mul
from typing import NamedTuple

from envfarm.harness.apply.placement import HEAD, SIDES, TAIL, Gap, Hold, Placement
from envfarm.harness.apply.refusals import Budget
from envfarm.harness.apply.source import Source, definitions, indent, words

TELLING = 5.0
"""A line with more rarity than this is long, and the file has it once."""
_CONTEXT_LINES = 3


class Evidence(NamedTuple):
    """Counts are logarithms, as new code is often a copy of many old lines."""

    context: float
    """How rare the outermost unchanged lines are."""
    named_ends: float
    loose_ends: float
    unmarked_ends: float
    """Ends of the sketch where the file goes on, though no marker says so."""
    idle: float
    """It changes nothing."""
    one_change: float
    line_for_line: float
    """The share of its changes that add as many lines as they remove."""
    copied: float
    """Lines that it adds, though the file has them once elsewhere."""
    rare_lost: float
    """Lines that it removes, and that the file has once."""
    ends_lost: float
    """Lines that it removes, and that could have been its first or last."""
    cuts_a_paragraph: float
    """All it does is to remove lines that blank ones set off."""
    ragged: float
    """It removes the end of a block without its start."""
    spills: float
    """The hunk is one whole block, and it removes lines from outside that."""
    unbalanced: float
    """It opens or closes other brackets than the lines that it stands for."""
    replaces: float
    """It both removes and adds lines."""
    likeness: float
    """Of the words that it adds to those that it removes."""
    rare_shared: float
    """How rare the words are that it both removes and adds."""
    swapped: float
    """Words that go, for as many new ones."""
    renames: float
    """It removes one definition and adds another, as a copy would that was laid over its model."""
    redefines: float
    """It adds a definition of a name that the file keeps one of."""


# From `python -m benchmarks.apply.fit`, on the projects that docs/apply.md names.
WEIGHTS = Evidence(
    context=2.0,
    named_ends=-0.3,
    loose_ends=-4.7,
    unmarked_ends=-5.0,
    idle=-4.2,
    one_change=1.0,
    line_for_line=1.1,
    copied=-2.3,
    rare_lost=-0.9,
    ends_lost=-1.1,
    cuts_a_paragraph=2.1,
    ragged=-1.3,
    spills=-1.4,
    unbalanced=-3.2,
    replaces=-2.0,
    likeness=4.7,
    rare_shared=1.8,
    swapped=-0.7,
    renames=-2.5,
    redefines=-1.4,
)


def score(source: Source, placement: Placement, budget: Budget) -> float:
    """The difference between two scores is roughly the logarithm of their odds."""
    return fsum(map(mul, WEIGHTS, weigh(source, placement, budget)))


def weigh(source: Source, placement: Placement, budget: Budget) -> Evidence:
    hunk, gaps, holds = placement.hunk, placement.gaps, placement.holds
    old, new = source.keys[placement.start : placement.end], hunk.keys
    removed = [key for gap in gaps for key in gap.old]
    added = [key for gap in gaps for key in gap.new]
    budget.spend(40 + 2 * (len(new) + len(removed)) + sum(map(len, old + new)) // 30)
    old_words, new_words = set(words(removed)), set(words(added))
    shared, shown = old_words & new_words, set(words(new))
    old_names, new_names = definitions(removed), definitions(added)
    spills = _is_one_block(new) and _outermost(old, new[0]) > _outermost(new, new[0])
    # A whole block is often sent with no marker after it.
    at_edge = (placement.start == 0, placement.end == len(source) and not spills)
    return Evidence(
        context=sum(_context(source, placement, side) for side in SIDES),
        named_ends=holds.count(Hold.NAME),
        loose_ends=holds.count(Hold.LOOSE),
        unmarked_ends=sum(not (hunk.marked[side] or at_edge[side]) for side in SIDES),
        idle=not gaps,
        one_change=len(gaps) == 1,
        line_for_line=sum(len(gap.old) == len(gap.new) > 0 for gap in gaps) / max(len(gaps), 1),
        copied=log1p(sum(rarity(source, key) > TELLING for key in added if key in source.places)),
        rare_lost=log1p(sum(rarity(source, key) > TELLING for key in removed)),
        ends_lost=log1p(removed.count(new[HEAD]) + removed.count(new[TAIL])),
        cuts_a_paragraph=len(gaps) == 1 and not added and _is_a_paragraph(source, gaps[0]),
        ragged=any(min(map(indent, g.old)) < indent(g.old[0]) for g in gaps if g.old and not g.new),
        spills=spills,
        unbalanced=depth(old) != depth(new),
        replaces=bool(removed and added),
        likeness=len(shared) / max(len(old_words | new_words), 1),
        rare_shared=log1p(fsum(1 / source.word_counts[word] for word in shared)),
        swapped=log1p(min(len(old_words - shown), len(new_words.difference(words(old))))),
        renames=bool(old_names - new_names and new_names - old_names),
        redefines=any(map(source.namesakes, new_names - old_names)),
    )


def _context(source: Source, placement: Placement, side: int) -> float:
    keys = placement.hunk.keys
    if placement.gaps:
        changed = placement.gaps[side].new_range
        keys = keys[: changed.start] if side == HEAD else keys[changed.stop :]
    outermost = islice(filter(None, keys[:: side or 1]), _CONTEXT_LINES)
    return log1p(sum(rarity(source, key) for key in outermost))


def _is_one_block(keys: Sequence[str]) -> bool:
    is_closed = depth(keys[:1]) > 0 and depth(keys) == 0
    return _outermost(keys, keys[0]) == 1 + is_closed < len(keys)


def _outermost(keys: Sequence[str], first: str) -> int:
    """How many of the lines are not indented under `first`."""
    level = indent(first)
    return sum(indent(key) <= level for key in keys if key)


def _is_a_paragraph(source: Source, gap: Gap) -> bool:
    seams = (gap.old_range.start, gap.old_range.stop)
    return bool(gap.old) and all("" in source.keys[max(at - 1, 0) : at + 1] for at in seams)


def rarity(source: Source, key: str) -> float:
    """Up to 6, for a long line that the file has once."""
    return min(len(key.lstrip()) / 2 + 1, 6) / sqrt(len(source.places[key]))


def depth(keys: Sequence[str]) -> int:
    text = "".join(keys)
    return sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))
