"""Splits a sketch, at its markers, into the hunks that each replace one stretch of the file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, takewhile

from envfarm.harness.apply.markers import is_marker
from envfarm.harness.apply.refusals import Refusal, cite
from envfarm.harness.apply.source import IMPORT, Source, split_lines

MAX_SKETCH_LINES = 10_000
MAX_SKETCH_CHARS = 500_000
_MOST_PRAGMA_LINES = 3
_PYTHON = (".py", ".pyi")
_PROSE = (".md", ".markdown", ".mdx")


@dataclass(frozen=True)
class Hunk:
    lines: Sequence[str]
    """The first and the last are not blank."""
    number: int
    """Of its first line in the sketch."""
    blanks: tuple[int, int]
    """Before and after it. Beside a marker, they are as often decoration as they are content."""
    marked: tuple[bool, bool]
    """Whether a marker comes before it, and after it."""

    @cached_property
    def keys(self) -> list[str]:
        return [line.rstrip() for line in self.lines]

    def __str__(self) -> str:
        return f"the part at line {self.number} of the sketch ({cite(self.lines[0])})"


def parse(sketch: str, source: Source, path: str) -> list[Hunk]:
    lines = read_sketch(sketch, path)
    hunks = []
    for before, after in pairwise([-1, *find_markers(lines, source, path), len(lines)]):
        if filled := [n for n in range(before + 1, after) if lines[n].strip()]:
            first, last = filled[0], filled[-1]
            blanks, marked = (
                (first - before - 1, after - last - 1),
                (before >= 0, after < len(lines)),
            )
            hunks.append(Hunk(lines[first : last + 1], first + 1, blanks, marked))
    if not hunks:
        raise Refusal("the sketch has no code. Show the new lines between unchanged ones.")
    if hunks[0].marked[1] and _skips_a_header(hunks[0], source):
        hunks[0] = replace(hunks[0], marked=(True, True))
    return hunks


def _skips_a_header(hunk: Hunk, source: Source) -> bool:
    """A sketch often starts at the imports, with no marker for a docstring or licence above."""
    if not IMPORT.match(hunk.keys[0]) or source.places.keys().isdisjoint(filter(None, hunk.keys)):
        return False
    header = list(takewhile(lambda key: not IMPORT.match(key), source.keys))
    is_a_header = len(header) > _MOST_PRAGMA_LINES or any('"""' in key for key in header)
    return is_a_header and len(header) < len(source)


def read_sketch(sketch: str, path: str) -> list[str]:
    if len(sketch) > MAX_SKETCH_CHARS or sketch.count("\n") > MAX_SKETCH_LINES:
        raise Refusal(
            f"the sketch has over {MAX_SKETCH_LINES} lines or {MAX_SKETCH_CHARS} characters."
            " Send it in parts."
        )
    if "\0" in sketch or re.search("[\ud800-\udfff]", sketch):
        raise Refusal("the sketch has a NUL, or is not valid Unicode. Use shell.")
    return unfenced(sketch, path)


def unfenced(text: str, path: str) -> list[str]:
    """The lines, less a code fence around them all. In Markdown, a fence may be content."""
    lines = split_lines(text := text.removeprefix("\ufeff"))
    inner = split_lines(text.strip())
    fence = re.fullmatch(r"(`{3,}+|~{3,}+) ?([^`\s]*+)[^`]*+", inner[0]) if inner[1:] else None
    if not fence or inner[-1].strip() != fence[1]:
        return lines
    if path.lower().endswith(_PROSE) and fence[2].lower() not in ("md", "markdown", "mdx"):
        is_wrapped = len(inner) > 2 and is_marker(inner[1]) and is_marker(inner[-2])
        return inner[1:-1] if is_wrapped else lines
    return inner[1:-1]


def find_markers(lines: Sequence[str], source: Source, path: str) -> list[int]:
    filled = [(number, line.rstrip()) for number, line in enumerate(lines) if line.strip()]
    keys = ["", *(key for _, key in filled), ""]
    like_markers = {key for key in set(keys) if is_marker(key)}
    pairs = set(pairwise(filter(None, source.keys))) if like_markers & source.places.keys() else ()
    return [
        number
        for (number, key), before, after in zip(filled, keys, keys[2:], strict=False)
        if key in like_markers
        and (before, key) not in pairs
        and (key, after) not in pairs
        and not (path.lower().endswith(_PYTHON) and _is_ellipsis(before, key))
    ]


def _is_ellipsis(before: str, key: str) -> bool:
    """Python has one as the body of a stub, in a tuple type, and in a doctest."""
    code = before.partition("  #")[0]
    leads_to_one = code.endswith((":", ",", '"""', "'''")) or code.lstrip().startswith(
        (">>>", "...", "#")
    )
    return key.lstrip() == "..." and key != "..." and leads_to_one
