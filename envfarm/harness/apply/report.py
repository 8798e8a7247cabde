"""What the policy is told of a merge: enough to see that it went as meant."""

from collections.abc import Iterator
from itertools import islice

from envfarm.harness.apply.changes import Merged
from envfarm.harness.apply.placement import HEAD, TAIL

_MOST_LINES = 60
_MOST_LINES_A_SIDE = 10
_MOST_LINE_CHARS = 160


def report(path: str, merged: Merged) -> str:
    added = sum(len(change.lines) for change in merged.changes)
    removed = sum(change.end - change.start for change in merged.changes)
    diff = [_cut(line) for line in islice(_diff(merged), _MOST_LINES + 1)]
    if len(diff) > _MOST_LINES:
        diff[-1] = "[More changes follow. Read the file to see them.]"
    return "\n".join([f"Edited {path}: +{added} -{removed} lines.", *_kept(merged), *diff])


def _kept(merged: Merged) -> Iterator[str]:
    first, last = merged.placements[0], merged.placements[-1]
    if first.start and not first.hunk.marked[HEAD]:
        yield "The lines before the sketch were kept."
    if last.end < len(merged.source) and not last.hunk.marked[TAIL]:
        yield "The lines after the sketch were kept."


def _diff(merged: Merged) -> Iterator[str]:
    """Each change between two unchanged lines, under the number that the first now has."""
    lines, shown, shift = merged.source.lines, -1, 0
    following = [*(change.start for change in merged.changes[1:]), len(lines)]
    for (start, end, new), next_start in zip(merged.changes, following, strict=True):
        first = max(start - 1, shown, 0)
        if first > shown:
            yield f"@@ line {first + shift + 1} @@"
        yield from (f" {line}" for line in lines[first:start])
        yield from _side("-", lines[start:end])
        yield from _side("+", list(new))
        shown, shift = min(end + 1, next_start), shift + len(new) - (end - start)
        yield from (f" {line}" for line in lines[end:shown])


def _side(sign: str, lines: list[str]) -> list[str]:
    if len(lines) > _MOST_LINES_A_SIDE + 1:
        half = _MOST_LINES_A_SIDE // 2
        lines = [*lines[:half], f"[{len(lines) - 2 * half} more lines]", *lines[-half:]]
    return [sign + line for line in lines]


def _cut(line: str) -> str:
    return line if len(line) <= _MOST_LINE_CHARS else f"{line[:_MOST_LINE_CHARS]}…"
