"""A file of any size as text, a piece at a time, in a form that gives back its exact bytes.

A byte-order mark selects UTF-16. All else is UTF-8, in which a stray byte is shown as Latin-1.
"""

import codecs
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from envfarm.guest.deadline import deadline
from envfarm.guest.files import read_up_to

BLOCK_BYTES = 1 << 20

_MOST_PROC_BYTES = 1 << 30
STRAYS_AS_LATIN_1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}


class _Codec(NamedTuple):
    mark: bytes
    info: codecs.CodecInfo
    errors: str


# Looked up now, as the agent cannot import later.
_UTF_8 = _Codec(b"", codecs.lookup("utf-8"), "surrogateescape")
_MARKED = (
    _UTF_8._replace(mark=codecs.BOM_UTF8),
    _Codec(codecs.BOM_UTF16_LE, codecs.lookup("utf-16-le"), "surrogatepass"),
    _Codec(codecs.BOM_UTF16_BE, codecs.lookup("utf-16-be"), "surrogatepass"),
)


class Piece(NamedTuple):
    """The two texts are equally long. No piece ends between a CR and its LF."""

    exact: str
    shown: str


class Text:
    """What it knows of the encoding and the line ends holds for the pieces that were read."""

    def __init__(self, descriptor: int, size: int) -> None:
        self.head = read_up_to(descriptor, min(size, BLOCK_BYTES) or BLOCK_BYTES, 0)
        # A file in /proc claims to be empty, and one in /sys to fill a page.
        self.size = size if size > BLOCK_BYTES else len(self.head)
        self._end = _MOST_PROC_BYTES if not size and self.size == BLOCK_BYTES else self.size
        self._descriptor = descriptor
        self._codec = _UTF_8
        for codec in _MARKED:
            if self.head.startswith(codec.mark):
                self._codec = codec
        self.start = len(self._codec.mark)
        self.is_utf_16 = self.start == 2
        self.is_binary = self.head[2:4] == b"\0\0" if self.is_utf_16 else b"\0" in self.head
        self.has_strays = False
        self._has_utf_8 = self.start > 0

    @property
    def is_latin_1(self) -> bool:
        return self.has_strays and not self._has_utf_8

    def in_time(self) -> AbstractContextManager[None]:
        """A deadline costs more than reading a small file."""
        return deadline("use shell") if self._end > BLOCK_BYTES else nullcontext()

    def encode(self, exact: str) -> bytes:
        return self._codec.info.encode(exact, self._codec.errors)[0]

    def __iter__(self) -> Iterator[Piece]:
        decoder = self._codec.info.incrementaldecoder(self._codec.errors)
        # Half a UTF-16 unit at the end is no text.
        end = self._end - (self._end % 2 if self.is_utf_16 else 0)
        block, offset, held = self.head[self.start : end], len(self.head), ""
        while True:
            is_last = offset >= end or not block
            exact, held = held + decoder.decode(block, is_last), ""
            if not is_last and exact.endswith("\r"):
                exact, held = exact[:-1], "\r"
            yield Piece(exact, self._shown(exact))
            if is_last:
                return
            block = read_up_to(self._descriptor, min(BLOCK_BYTES, end - offset), offset)
            offset += len(block)

    def _shown(self, exact: str) -> str:
        if exact.isascii() or self.is_utf_16:
            return exact
        data = self.encode(exact)
        if len(data) == len(exact):
            self.has_strays = True
            return data.decode("latin-1")
        self._has_utf_8 = True
        if len(exact.encode(errors="ignore")) == len(data):
            return exact
        self.has_strays = True
        return exact.translate(STRAYS_AS_LATIN_1)


def with_lf(text: str) -> str:
    """The model sees LF line ends, whatever the file has."""
    return text.replace("\r\n", "\n")
