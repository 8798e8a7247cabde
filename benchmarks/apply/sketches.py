"""Writes an edit as a model might. It knows nothing of the merger, or of which lines are unique."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from random import Random

from benchmarks.apply.edits import Edit

WORDINGS = [
    *["... existing code ..."] * 6,
    "... rest of the code ...",
    "... rest of the file unchanged ...",
    "...existing code...",
    "... Existing Code ...",
    "... (unchanged) ...",
    "... keep existing code",
    "existing code unchanged",
    "… other methods …",
    "...",
]
_DEFINITION = re.compile(
    r"\s*(?:(?:async|pub|export) )*(?:def|class|func|function|fn|impl|it)[ (<]"
)
_COMMENTS = {
    ".c .h .cc .cpp .cs .go .java .js .jsx .json .kt .mjs .rs .ts .tsx": ["// {}"] * 3
    + ["/* {} */"],
    ".css": ["/* {} */"],
    ".html .md .svg .vue .xml": ["<!-- {} -->"],
    ".hs .lua .sql": ["-- {}"],
}


@dataclass(frozen=True)
class Style:
    context: tuple[int, int] = (1, 3)
    """The least and most unchanged lines on each side of a change, drawn anew for each side."""
    counts_blanks: bool = False
    """If so, a blank line may be all the context that there is."""
    outer_markers: bool = True
    headings: bool = False
    """A change within a function or a class comes after the first line of that, and a marker."""
    one_sided: bool = False
    """Each change has context either before it or after it."""


@dataclass(frozen=True)
class Sketch:
    text: str
    replacements: list[tuple[str, str]]
    """The same parts, with the same context, as the `old` and `new` of exact matching."""
    stretches: list[range]
    """The lines of the file that each part stands for."""


def write_sketch(edit: Edit, style: Style, seed: int) -> Sketch:
    random = Random(f"{seed} {edit.commit} {edit.path}")
    before, after = lines_of(edit.before), lines_of(edit.after)
    suffix = PurePosixPath(edit.path).suffix
    forms = next((forms for names, forms in _COMMENTS.items() if suffix in names.split()), ["# {}"])
    form, wording = random.choice(forms), random.choice(WORDINGS)
    is_indented, padding = random.random() < 0.7, "\n" * (random.random() < 0.3)

    def marker(left_out: list[str]) -> str:
        first = next((line for line in left_out if line.strip()), "")
        margin = first[: len(first) - len(first.lstrip())] * is_indented
        words = wording if random.random() < 0.8 else random.choice(WORDINGS)
        return f"{padding}{margin}{form.format(words)}\n{padding}"

    pieces: list[str] = []
    replacements, stretches, done = [], [], 0
    for old, new in _parts(edit, before, style, random):
        if style.headings and (at := _heading(before, done, old.start)) is not None:
            pieces += [marker(before[done:at])] * (at > done) + [before[at]]
            done = at + 1
        if old.start > done and (pieces or style.outer_markers):
            pieces.append(marker(before[done : old.start]))
        shown = "".join(after[new.start : new.stop])
        pieces.append(shown)
        replacements.append(("".join(before[old.start : old.stop]), shown))
        stretches.append(old)
        done = old.stop
    if done < len(before) and style.outer_markers:
        pieces.append(marker(before[done:]))
    text = "".join(pieces)
    if random.random() < 0.2 and "```" not in text:
        text = f"```{suffix[1:]}\n{text.rstrip(chr(10))}\n```"
    return Sketch(text, replacements, stretches)


def lines_of(data: bytes) -> list[str]:
    """As a model reads them: no BOM, and LF line ends."""
    text = data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    *ended, last = text.split("\n")
    return [f"{line}\n" for line in ended] + [last] * bool(last)


def _heading(lines: list[str], floor: int, start: int) -> int | None:
    """The nearest definition that encloses line `start`, if it is from line `floor` on."""
    depth = sys.maxsize
    for at in range(min(start, len(lines) - 1), floor - 1, -1):
        if lines[at].strip() and (margin := len(lines[at]) - len(lines[at].lstrip())) < depth:
            if at < start and _DEFINITION.match(lines[at]):
                return at
            depth = margin
    return None


def _parts(
    edit: Edit, before: list[str], style: Style, random: Random
) -> Iterator[tuple[range, range]]:
    """Changes with their context. Those with nothing but blank lines between them are one part."""
    part: tuple[range, range] | None = None
    floors = [0, *(old.stop for old, _ in edit.hunks)]
    ceilings = [*(old.start for old, _ in edit.hunks[1:]), len(before)]
    for (old, new), floor, ceiling in zip(edit.hunks, floors, ceilings, strict=False):
        counts = [random.randint(*style.context), random.randint(*style.context)]
        if style.one_sided:
            counts[random.randrange(2)] = 0
        up = _reach(before[floor : old.start][::-1], counts[0], style)
        down = _reach(before[old.stop : ceiling], counts[1], style)
        old, new = (range(side.start - up, side.stop + down) for side in (old, new))
        if part and not "".join(before[part[0].stop : old.start]).strip():
            old, new = range(part[0].start, old.stop), range(part[1].start, new.stop)
        elif part:
            yield part
        part = old, new
    if part:
        yield part


def _reach(lines: list[str], count: int, style: Style) -> int:
    taken = 0
    while count and taken < len(lines):
        count -= style.counts_blanks or bool(lines[taken].strip())
        taken += 1
    return taken
