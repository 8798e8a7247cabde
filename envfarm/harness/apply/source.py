"""A file as the lines that a model sees, and the way back to its bytes."""

import codecs
import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from envfarm.guest.text import STRAYS_AS_LATIN_1, with_lf
from envfarm.harness.apply.refusals import Budget, Refusal, cite

MAX_LINES = 200_000
_DEEPEST = 200
_PIECE_CHARS = 1 << 16
LEAD = re.compile(
    r"""\s*+ (?: (?P<exit> return\b )
               | (?P<defines> (?:(?:async|export|pub(?:\(\w+\))?)\ )*+
                   (?:def|class|function|func(?:\ \([^()]*+\))?|fn)\ \w++[(:<\ ] )
               | (?P<imports> from\ [\w.]++\ import\b )
               | (?:(?:const|let|var|export)\ )*+ ["']?[\w.$-]++["']?\ ?(?:=(?!=)|:(?=\ )) )""",
    re.VERBOSE,
)
IMPORT = re.compile(r"(?:import|from|use|using|#include) ")
_WORD = re.compile(r"\w+")
_MOST_READ_CHARS = 1000


class Change(NamedTuple):
    """`lines` take the place of the file's lines from `start` up to `end`."""

    start: int
    end: int
    lines: Sequence[str]


class Source:
    def __init__(self, data: bytes) -> None:
        if b"\0" in data:
            raise Refusal("it is binary, or UTF-16. Use edit_file or shell.")
        if data.count(b"\n") > MAX_LINES:
            raise Refusal(f"it has over {MAX_LINES} lines. Use edit_file.")
        self.data = data
        self._bom = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
        self._raw = list(io.BytesIO(data[len(self._bom) :]))
        self._is_latin_1 = not data.isascii() and data.decode(errors="ignore").isascii()
        self.lines = split_lines(shown(data))
        self.keys = [line.rstrip() for line in self.lines]
        """What lines are compared by, as models do not copy trailing spaces."""
        places = defaultdict(list)
        for number, key in enumerate(self.keys):
            places[key].append(number)
        self.places = dict(places)

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def word_counts(self) -> Counter[str]:
        return Counter(words(self.keys))

    @cached_property
    def _leads(self) -> dict[str | None, list[int]]:
        leads = defaultdict(list)
        for number, key in enumerate(self.keys):
            leads[lead(key)].append(number)
        return leads

    def namesakes(self, key: str) -> list[int]:
        """The lines that define the same name."""
        return self._leads.get(start, []) if (start := lead(key)) else []

    def block_end(self, start: int, depth: int, budget: Budget) -> int:
        """The first line from `start` on that is indented by `depth` or less."""
        keys = self.keys
        outside = (n for n in range(start, len(keys)) if keys[n] and indent(keys[n]) <= depth)
        end = next(outside, len(keys))
        budget.spend(end - start)
        return end

    def changed(self, changes: Iterable[Change]) -> bytes:
        """The changes are in order. All other lines keep their bytes."""
        raw = self._raw.copy()
        if is_unended := bool(raw) and not raw[-1].endswith(b"\n"):
            raw[-1] += _end_of(raw[-2]) if raw[1:] else b"\n"
        merged, done = [], 0
        for start, end, lines in changes:
            line_end = _end_of(raw[min(start, len(raw) - 1)]) if raw else b"\n"
            merged += raw[done:start] + [self._encoded(line) + line_end for line in lines]
            done = end
        merged += raw[done:]
        if is_unended and merged:
            last = merged[-1]
            merged[-1] = self._raw[-1] if last is raw[-1] else last.removesuffix(_end_of(last))
        return self._bom + b"".join(merged)

    def _encoded(self, line: str) -> bytes:
        try:
            return line.encode("latin-1" if self._is_latin_1 else "utf-8")
        except UnicodeEncodeError:
            raise Refusal(f"it is Latin-1, in which {cite(line)} cannot be written.") from None


def shown(data: bytes) -> str:
    """As `read_file` has it: UTF-8, with any stray byte as Latin-1."""
    text = data.decode("utf-8-sig", errors="surrogateescape")
    # In pieces, so that other threads get their turn.
    pieces = (text[at : at + _PIECE_CHARS] for at in range(0, len(text), _PIECE_CHARS))
    return "".join(piece.translate(STRAYS_AS_LATIN_1) for piece in pieces)


def split_lines(text: str) -> list[str]:
    """Only LF and CRLF end a line."""
    return with_lf(text).removesuffix("\n").split("\n") if text else []


def indent(line: str) -> int:
    start = line[:_DEEPEST]
    return len(start) - len(start.lstrip())


def lead(line: str) -> str | None:
    """The start of a line, if a block would hardly have two lines that start so."""
    return found[0] if (found := LEAD.match(line)) else None


def definitions(lines: Sequence[str]) -> set[str]:
    """The leads of the functions and classes that start at these lines."""
    return {found[0] for found in map(LEAD.match, lines) if found and found["defines"]}


def words(lines: Iterable[str]) -> Iterator[str]:
    return chain.from_iterable(_WORD.findall(line, 0, _MOST_READ_CHARS) for line in lines)


def _end_of(line: bytes) -> bytes:
    return b"\r\n" if line.endswith(b"\r\n") else b"\n"
