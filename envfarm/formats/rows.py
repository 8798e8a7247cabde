"""Reads the rows of a large JSONL file in any order."""

import os
import weakref
from array import array
from pathlib import Path
from typing import Any

from envfarm.errors import InputError
from envfarm.formats.shelves import refuse_too_many
from envfarm.inputs import MAX_LINE_CHARS, parse_row, too_long, unreadable

_BLANK = "\xef\xbb\xbf \t\r\n"


class Rows:
    """Holds only where each row lies."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # Kept open, so that the file may be moved or replaced during a run.
        self._fd = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._fd)
        self._version = self._current_version()
        self._lines, self._starts, self._sizes = array("L"), array("Q"), array("L")
        self._index()

    def __len__(self) -> int:
        return len(self._lines)

    def read(self, index: int) -> tuple[str, Any]:
        """The row, after its place as `path:line`."""
        place = f"{self._path}:{self._lines[index]}"
        data = os.pread(self._fd, self._sizes[index], self._starts[index])
        if self._current_version() != self._version:
            raise InputError(f"{self._path}: was edited while its tasks were in use")
        try:
            return place, parse_row(data.decode("utf-8-sig"), place)
        except UnicodeDecodeError as error:
            raise unreadable(place, error) from None

    def _index(self) -> None:
        start = 0
        # In Latin-1 a character is a byte, so lengths are offsets.
        with open(self._fd, encoding="latin-1", newline="", closefd=False) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS), ""), 1):
                if len(line) >= MAX_LINE_CHARS:
                    raise too_long(f"{self._path}:{number}")
                if line.lstrip(_BLANK):
                    self._lines.append(number)
                    self._starts.append(start)
                    self._sizes.append(len(line))
                    refuse_too_many(self._path, len(self))
                start += len(line)

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._fd)
        return status.st_size, status.st_mtime_ns
