"""What a hunk with no unchanged line at one end may still do: add lines, but not guess at any."""

import re
from collections.abc import Sequence

from rapidfuzz.distance import LCSseq

from envfarm.harness.apply.placement import HEAD, SIDES, TAIL, Gap, Hold, Placement, place
from envfarm.harness.apply.refusals import Budget, Unsure, cite
from envfarm.harness.apply.scoring import TELLING, depth, rarity
from envfarm.harness.apply.sketch import Hunk
from envfarm.harness.apply.source import IMPORT, Source, definitions, indent, lead, words

_ALIKE = 0.4
_COMPARED_CHARS = 4000
_TOKEN = re.compile(r"\w+|\S")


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
    if placement.end == len(source) and (name := _last_definition_lost(placement)):
        raise Unsure(
            f"{placement.hunk} would delete {cite(name)} at the end of the file. To keep it, end"
            " the sketch with a marker. To delete it, use edit_file."
        )


def _last_definition_lost(placement: Placement) -> str | None:
    """With the last marker forgotten, a closing bracket can be taken for the file's last one."""
    hunk = placement.hunk
    if hunk.marked != (True, False) or not placement.gaps:
        return None
    _, changed, old, new = placement.gaps[TAIL]
    if len(old) <= len(new) + 1 or any(words(hunk.keys[changed.stop :])):
        return None
    return min(definitions(old) - definitions(hunk.keys), default=None)


def unheld(source: Source, hunk: Hunk, side: int) -> Unsure:
    verb, where = ("starts", "before") if side == HEAD else ("ends", "after")
    key, text = hunk.keys[side], hunk.keys[side].lstrip()
    advice = f"Show 2 or 3 unchanged lines {where} the change, exactly as the file has them."
    if key not in source.places and (twin := _unindented(source).get(text)):
        advice += f" Line {twin} of the file has this text, indented differently."
    elif not any(hunk.marked):
        advice += " To replace the whole file, use write_file."
    return Unsure(f"{hunk} {verb} with {cite(key)}, which does not tell what it replaces. {advice}")


def are_alike(old: Sequence[str], new: Sequence[str], budget: Budget) -> bool:
    a, b = (_TOKEN.findall(" ".join(keys)[:_COMPARED_CHARS]) for keys in (old, new))
    budget.spend((len(a) + len(b)) // 3 + len(a) * len(b) // 5000)
    return 2 * LCSseq.similarity(a, b) / max(len(a) + len(b), 1) >= _ALIKE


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
    if any(map(source.namesakes, names)):
        return False
    if _imports(placement.gaps[side]):
        return not any(key in source.places for key in new)
    if names and (len(new) > 1 or placement.start == placement.end):
        return True
    nearest = [*filter(None, placement.beyond(source, side, 2 * len(new) + 10))][: len(new)]
    return not are_alike(nearest[::-1] if side == HEAD else nearest, new, budget)


def _names(gap: Gap) -> list[str]:
    """The new lines that define something, other than within another of them."""
    level = min(map(indent, gap.new))
    return [key for key in gap.new if indent(key) == level and lead(key)]


def _imports(gap: Gap) -> bool:
    return all(map(IMPORT.match, gap.new))


def _only_rewrites(gap: Gap, budget: Budget) -> bool:
    """A marker may have been forgotten here, so lines go only if like ones take their place."""
    if not gap.old:
        return True
    is_retitled = len(gap.old) == len(gap.new) == 1 and gap.old[0][:2] == gap.new[0][:2] == "# "
    return is_retitled or (len(gap.old) <= len(gap.new) + 1 and are_alike(gap.old, gap.new, budget))
