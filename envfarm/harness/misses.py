"""Says why an edit missed, and what in the file is nearest to the text that it looked for.

The work is bounded by size and not by time, so load does not change the answer.
"""

import asyncio
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from pydantic import BaseModel
from rapidfuzz import fuzz, process

from envfarm.farm.line import parse
from envfarm.farm.vm import VM
from envfarm.harness.viewing import view

_SEARCHED_LINES = 50_000
_SEARCHED_CHARS = 3 << 19
_ANCHORS = 4
_ANCHOR_CHARS = 120
_PLACES = 5
_COMPARED_CHARS = 4000
_LEAST_SCORE = 60.0
_SHOWN_LINES = 40
_SHOWN_LINE_CHARS = 300


class _Lines(NamedTuple):
    first: int
    lines: list[str]


class _Hits(BaseModel):
    lines: list[str]


async def explain_miss(vm: VM, path: str, old: str) -> str:
    wanted = old.replace("\r\n", "\n").strip("\n").split("\n")
    start, anchors = await view(vm, path, 1, _SEARCHED_LINES, _SEARCHED_CHARS), _anchors(wanted)
    parts = [_Lines(1, start.lines)]
    if anchors and not start.is_whole:
        with suppress(OSError):
            parts += await _around(vm, path, anchors, reach=len(wanted) - 1)
    if not (nearest := await asyncio.to_thread(_nearest, parts, wanted, anchors)):
        return "Nothing in it is close. Read the file, and copy the text exactly."
    is_spacing = "".join("".join(wanted).split()) in "".join("".join(nearest.lines).split())
    heading = (
        "The nearest text differs only in white space" if is_spacing else "The nearest text is"
    )
    return f"{heading}:\n{_numbered(nearest, wanted)}"


def _anchors(wanted: list[str]) -> list[tuple[int, str]]:
    """The longest lines, with their places. One line has its halves too, as one may be right."""
    lines = [(index, line.strip()[:_ANCHOR_CHARS]) for index, line in enumerate(wanted)]
    anchors = sorted(lines, key=lambda pair: -len(pair[1]))[:_ANCHORS]
    if len(wanted) == 1 and (half := len(line := anchors[0][1]) // 2):
        anchors += [(0, line[:half]), (0, line[half:])]
    return [anchor for anchor in anchors if anchor[1]]


async def _around(vm: VM, path: str, anchors: list[tuple[int, str]], reach: int) -> list[_Lines]:
    """The parts worth a look, in a file or in lines that are too long to fetch."""
    pattern, absolute = "|".join(re.escape(text) for _, text in anchors), vm.absolute(path)
    header, _ = await vm.link.call_as_user(
        "grep", root="", path=absolute, pattern=pattern, limit=2 * _PLACES
    )
    name, parts = posixpath.normpath(absolute).removeprefix("/"), []
    for line in parse(_Hits, header).lines[: 2 * _PLACES]:
        if hit := re.fullmatch(r"(?s):(\d{1,12}):(.*)", line.removeprefix(name)):
            parts.append(_Lines(number := int(hit[1]), [hit[2]]))
            if reach:
                seen = await view(vm, path, max(number - reach, 1), 2 * reach + 1)
                parts.append(_Lines(seen.first, seen.lines))
    return parts


def _nearest(
    parts: list[_Lines], wanted: list[str], anchors: list[tuple[int, str]]
) -> _Lines | None:
    best, best_score, text = None, _LEAST_SCORE, _plain(wanted)
    for part in parts:
        for start in sorted(set(_starts(part.lines, anchors))):
            lines = part.lines[start : start + len(wanted)]
            if (score := _score(text, _plain(lines))) > best_score:
                best, best_score = _Lines(part.first + start, lines), score
    return best


def _starts(lines: list[str], anchors: list[tuple[int, str]]) -> Iterator[int]:
    heads = [line.strip()[:_ANCHOR_CHARS] for line in lines]
    for index, anchor in anchors:
        alike = process.extract(anchor, heads, scorer=fuzz.ratio, limit=_PLACES)
        holding = islice((n for n, line in enumerate(lines) if anchor in line), 10 * _PLACES)
        yield from (max(n - index, 0) for n in (*(n for _, _, n in alike), *holding))


def _plain(lines: Sequence[str]) -> str:
    return "\n".join(line.strip() for line in lines[:_COMPARED_CHARS])[:_COMPARED_CHARS]


def _score(wanted: str, found: str) -> float:
    """A short text may be meant as part of a line."""
    is_part = len(wanted) <= _ANCHOR_CHARS and len(found) > len(wanted)
    return max(
        fuzz.ratio(wanted, found), 0.95 * fuzz.partial_ratio(wanted, found) if is_part else 0
    )


def _numbered(nearest: _Lines, wanted: list[str]) -> str:
    """Of a long match, the part that starts just before the first difference."""
    pairs = list(zip(nearest.lines, wanted, strict=False))
    differing = next((n for n, (line, meant) in enumerate(pairs) if line != meant), 0)
    start = max(min(differing - 3, len(pairs) - _SHOWN_LINES), 0)
    shown = enumerate(pairs[start : start + _SHOWN_LINES], nearest.first + start)
    return "\n".join(f"{number}\t{_part(line, meant)}" for number, (line, meant) in shown)


def _part(line: str, meant: str) -> str:
    if len(line) <= _SHOWN_LINE_CHARS:
        return line
    match = fuzz.partial_ratio_alignment(meant[:_ANCHOR_CHARS], line)
    start = max((match.dest_start if match else 0) - _SHOWN_LINE_CHARS // 4, 0)
    end = start + _SHOWN_LINE_CHARS
    return "[...]" * (start > 0) + line[start:end] + "[...]" * (end < len(line))
