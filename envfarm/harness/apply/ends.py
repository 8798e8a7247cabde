"""What a hunk with no unchanged line at one end may still do: add lines, but not guess at any."""

import re

from envfarm.harness.apply.candidates import namesakes
from envfarm.harness.apply.placement import HEAD, SIDES, TAIL, Gap, Hold, Placement, lead, place
from envfarm.harness.apply.refusals import Budget, Unsure, cite
from envfarm.harness.apply.scoring import TELLING, compare, depth, rarity
from envfarm.harness.apply.sketch import Hunk
from envfarm.harness.apply.source import Source, indent

ALIKE = 0.4
_IMPORT = re.compile(r"(?:import|from|use|using|#include) ")


def addition(source: Source, hunk: Hunk, budget: Budget) -> Placement | None:
    """The hunk at the file's start or end, if it is whole, new, and at that end of the sketch."""
    if hunk.marked[HEAD] == hunk.marked[TAIL] or indent(hunk.keys[0]) or depth(hunk.keys):
        return None
    at, side = (len(source), HEAD) if hunk.marked[HEAD] else (0, TAIL)
    known = [key for key in hunk.keys if key and key in source.places]
    if hunk.keys[side] in known or any(rarity(source, key) > TELLING for key in known):
        return None
    # A method that is shown without its indentation is not a new function.
    start = lead(hunk.keys[0]) or hunk.keys[0]
    if any(text.startswith(start) for text in _unindented(source)):
        return None
    placement = place(source, hunk, at, at, budget)
    return placement if _is_new(source, placement, side, budget) else None


def check_ends(source: Source, placement: Placement, budget: Budget) -> None:
    if placement.start == placement.end:
        if not addition(source, placement.hunk, budget):
            raise unheld(source, placement.hunk, HEAD if placement.start else TAIL)
        return
    for side in SIDES:
        hold = placement.holds[side]
        if hold is Hold.LOOSE and not _only_adds(source, placement, side, budget):
            raise unheld(source, placement.hunk, side)
        if hold is Hold.EDGE and not _only_rewrites(placement.gaps[side], budget):
            raise unheld(source, placement.hunk, side)


def unheld(source: Source, hunk: Hunk, side: int) -> Unsure:
    verb, where = ("starts", "before") if side == HEAD else ("ends", "after")
    key, text = hunk.keys[side], hunk.keys[side].lstrip()
    advice = f"Show 2 or 3 unchanged lines {where} the change, exactly as the file has them."
    if key not in source.places and (twin := _unindented(source).get(text)):
        advice += f" Line {twin} of the file has this text, indented differently."
    elif not any(hunk.marked):
        advice += " To replace the whole file, use write_file."
    return Unsure(f"{hunk} {verb} with {cite(key)}, which does not tell what it replaces. {advice}")


def _unindented(source: Source) -> dict[str, int]:
    return {key.lstrip(): numbers[0] + 1 for key, numbers in source.places.items()}


def _only_adds(source: Source, placement: Placement, side: int, budget: Budget) -> bool:
    """Whether the new lines could hardly be meant to replace the file's next ones."""
    gap = placement.gaps[side]
    if gap.old or depth(gap.new) or placement.holds[~side] is not Hold.CONTEXT:
        return False
    beyond, level = placement.beyond(source, side, 10), min(map(indent, gap.new))
    nearest = next(filter(None, beyond), None)
    ends_a_block = nearest is None or indent(nearest) < level
    is_a_block = bool(_names(gap)) or gap.new[-1].rstrip(";,").endswith(("}", "})"))
    stands_apart = placement.is_set_off(side) and not any(beyond[:1])
    has_room = ends_a_block or (is_a_block and stands_apart) or _imports(gap)
    return has_room and _is_new(source, placement, side, budget)


def _is_new(source: Source, placement: Placement, side: int, budget: Budget) -> bool:
    """Whether the lines at this end neither name nor resemble what the file has."""
    new = placement.gaps[side].new
    names = _names(placement.gaps[side])
    if any(namesakes(source, key, budget) for key in names):
        return False
    if _imports(placement.gaps[side]):
        return not any(key in source.places for key in new)
    if names and (len(new) > 1 or placement.start == placement.end):
        return True
    nearest = [*filter(None, placement.beyond(source, side, 2 * len(new) + 10))][: len(new)]
    return compare(nearest[::-1] if side == HEAD else nearest, new, budget)[0] < ALIKE


def _names(gap: Gap) -> list[str]:
    """The new lines that define something, other than within another of them."""
    level = min(map(indent, gap.new))
    return [key for key in gap.new if indent(key) == level and lead(key)]


def _imports(gap: Gap) -> bool:
    return all(map(_IMPORT.match, gap.new))


def _only_rewrites(gap: Gap, budget: Budget) -> bool:
    """A marker may have been forgotten here, so lines go only if like ones take their place."""
    if not gap.old:
        return True
    return len(gap.old) <= len(gap.new) + 1 and compare(gap.old, gap.new, budget)[0] >= ALIKE
