"""A file as the lines that a model sees, and the way back to its bytes."""

import codecs
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from envfarm.harness.apply.refusals import Refusal, cite

MAX_LINES = 200_000


class Change(NamedTuple):
    """`lines` take the place of the file's lines from `start` up to `end`."""

    start: int
    end: int
    lines: Sequence[str]


class Source:
    def __init__(self, data: bytes) -> None:
        if b"\0" in data:
            raise Refusal("the file is binary, or UTF-16. Use shell.")
        if data.count(b"\n") > MAX_LINES:
            raise Refusal(f"the file has over {MAX_LINES} lines. Use edit_file.")
        self.data = data
        self._bom = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
        self._raw = list(io.BytesIO(data[len(self._bom) :]))
        self.lines = split_lines(data.decode("utf-8-sig", errors="replace"))
        self.keys = [line.rstrip() for line in self.lines]
        """What lines are compared by, as models do not copy trailing spaces."""
        places = defaultdict(list)
        for number, key in enumerate(self.keys):
            places[key].append(number)
        self.places = dict(places)

    def __len__(self) -> int:
        return len(self.lines)

    def changed(self, changes: Iterable[Change]) -> bytes:
        """The changes are in order. All other lines keep their bytes."""
        raw, is_utf8 = self._raw.copy(), self.data.decode(errors="replace").encode() == self.data
        if is_unended := bool(raw) and not raw[-1].endswith(b"\n"):
            raw[-1] += (last_end := self._line_end(len(raw) - 2))
        merged, done = [], 0
        for start, end, lines in changes:
            line_end = self._line_end(min(start, len(raw) - 1 - is_unended))
            merged += raw[done:start] + [_encoded(line, is_utf8) + line_end for line in lines]
            done = end
        merged += raw[done:]
        if is_unended and merged:
            is_the_same = merged[-1] is raw[-1]
            merged[-1] = merged[-1].removesuffix(last_end if is_the_same else _end_of(merged[-1]))
        return self._bom + b"".join(merged)

    def _line_end(self, number: int) -> bytes:
        return _end_of(self._raw[number]) if number >= 0 else b"\n"


def split_lines(text: str) -> list[str]:
    """Only LF and CRLF end a line, as in `read_file`."""
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []


def indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _end_of(line: bytes) -> bytes:
    return b"\r\n" if line.endswith(b"\r\n") else b"\n"


def _encoded(line: str, is_utf8: bool) -> bytes:
    if not (is_utf8 or line.isascii()):
        raise Refusal(
            f"the file is not UTF-8, so the new line {cite(line)} has to be ASCII. Use edit_file"
            " for the part of it that changes, or shell."
        )
    return line.encode()
