"""Follows a JSONL file that another process appends to, or replaces."""

import json
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Generic, TypeVar

from pydantic import TypeAdapter

from envfarm.inputs import MAX_LINE_CHARS

_CHUNK_BYTES = 1 << 20
_SEAM_BYTES = 256

RowT = TypeVar("RowT")


def is_foreign(path: Path) -> bool:
    """It exists, and may lead out of the run: it or its folder is a link, or it is no file."""
    try:
        return os.path.islink(os.path.dirname(path)) or not stat.S_ISREG(os.lstat(path).st_mode)
    except (OSError, ValueError):
        return False


class Tail(Generic[RowT]):
    def __init__(self, path: Path, kind: type[RowT]) -> None:
        self.path = path
        self.rewrites = 0
        self._adapter = TypeAdapter(kind)
        self._inode: int | None = None
        self._start_over()

    def _start_over(self) -> None:
        self.rows: list[RowT] = []
        self.unreadable = 0
        self.share_read = 1.0
        self._offset = 0
        self._seam = b""
        self._is_in_a_long_line = False

    def advance(self) -> None:
        """Reads a chunk. `share_read` is under 1 if more is waiting."""
        self.share_read = 1.0
        if is_foreign(self.path):
            return
        with suppress(OSError), self.path.open("rb") as file:
            status = os.fstat(file.fileno())
            if self._offset and not self._is_the_same(file, status.st_ino):
                self._start_over()
                self.rewrites += 1
            self._inode = status.st_ino
            file.seek(self._offset)
            chunk = file.read(_CHUNK_BYTES)
            if not chunk.endswith(b"\n"):
                chunk += file.readline(MAX_LINE_CHARS)
            self._take(chunk)
            self.share_read = min(1.0, file.tell() / status.st_size) if status.st_size else 1.0

    def _is_the_same(self, file: BinaryIO, inode: int) -> bool:
        # An inode's number can be given out again, so the last bytes read must be there too.
        file.seek(self._offset - len(self._seam))
        return inode == self._inode and file.read(len(self._seam)) == self._seam

    def _take(self, chunk: bytes) -> None:
        *lines, last = chunk.split(b"\n")
        if lines and self._is_in_a_long_line:
            self._is_in_a_long_line = False
            del lines[0]
        rows = [self._parse(line) for line in lines if line.strip()]
        self.rows += [row for row in rows if row is not None]
        self.unreadable += sum(row is None for row in rows)
        if len(last) >= MAX_LINE_CHARS:
            self.unreadable += not self._is_in_a_long_line
            self._is_in_a_long_line = True
        elif last and (row := self._parse(last)) is not None:
            self.rows.append(row)
        else:
            # It is being written, or its writer was killed.
            chunk = chunk[: len(chunk) - len(last)]
        self._offset += len(chunk)
        self._seam = (self._seam + chunk[-_SEAM_BYTES:])[-_SEAM_BYTES:]

    def _parse(self, line: bytes) -> RowT | None:
        try:
            row: RowT = self._adapter.validator.validate_json(line)
        except ValueError:
            try:
                # pydantic's parser is the quicker, but refuses the names that are not UTF-8.
                return self._adapter.validate_python(json.loads(line))
            except (ValueError, RecursionError):
                return None
        return row
