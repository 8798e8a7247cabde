"""A file as the lines that a model sees, and the way back to its bytes."""

import codecs
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from envfarm.harness.apply.refusals import Budget, Refusal, cite

MAX_LINES = 200_000
_DEEPEST = 200
_PIECE_CHARS = 1 << 16
_STRAYS_AS_LATIN_1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}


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
    return "".join(piece.translate(_STRAYS_AS_LATIN_1) for piece in pieces)


def split_lines(text: str) -> list[str]:
    """Only LF and CRLF end a line."""
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []


def indent(line: str) -> int:
    start = line[:_DEEPEST]
    return len(start) - len(start.lstrip())


def _end_of(line: bytes) -> bytes:
    return b"\r\n" if line.endswith(b"\r\n") else b"\n"
