"""Reads and writes one part of a folder at a time. Holes are neither read nor written."""

import errno
import hashlib
import os
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path

from envfarm.cluster.depot.manifest import PART_BYTES, Member, members_of
from envfarm.farm.backends.sparse import data_runs

_ZEROS = bytes(4096)


class Parts:
    def __init__(self, folder: Path, files: Sequence[Member], part_bytes: int) -> None:
        self._folder, self._files, self._part_bytes = folder, files, part_bytes
        self._starts = [0, *accumulate(file.size for file in files)]

    def with_data(self) -> list[int]:
        found: set[int] = set()
        for file, start in zip(self._files, self._starts, strict=False):
            with (self._folder / file.path).open("rb") as opened:
                for offset, length in data_runs(opened.fileno()):
                    first, last = start + offset, start + offset + length - 1
                    found.update(range(first // self._part_bytes, last // self._part_bytes + 1))
        return sorted(found)

    def size(self, number: int) -> int:
        return min(self._part_bytes, self._starts[-1] - number * self._part_bytes)

    def read(self, number: int) -> bytearray | None:
        """None if it is all zeros, so that a copy reads the same wherever it has its holes."""
        data = bytearray(max(self.size(number), 0))
        for path, offset, span in self._pieces(number):
            with path.open("rb") as file:
                file.seek(offset)
                if file.readinto(memoryview(data)[span]) != span.stop - span.start:
                    raise OSError(errno.EIO, "The file shrank while it was read", str(path))
        return None if data == bytes(len(data)) else data

    def create(self) -> None:
        for file in self._files:
            (path := self._folder / file.path).parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as opened:
                opened.truncate(file.size)

    def write(self, number: int, data: bytes) -> None:
        for path, offset, span in self._pieces(number):
            with path.open("r+b") as file:
                for start, stop in _nonzero_runs(data, span, offset):
                    file.seek(offset + start - span.start)
                    file.write(memoryview(data)[start:stop])

    def finish(self) -> None:
        for file in self._files:
            os.chmod(self._folder / file.path, file.mode | 0o400)

    def _pieces(self, number: int) -> Iterator[tuple[Path, int, slice]]:
        """Each file in the part, the offset in that file, and the span in the part."""
        begin = position = number * self._part_bytes
        end = begin + self.size(number)
        while position < end:
            index = bisect_right(self._starts, position) - 1
            stop = min(end, self._starts[index + 1])
            span = slice(position - begin, stop - begin)
            yield self._folder / self._files[index].path, position - self._starts[index], span
            position = stop


def _nonzero_runs(data: bytes, span: slice, offset: int) -> Iterator[tuple[int, int]]:
    """In whole blocks of the file, in which `span` begins at `offset`."""
    run = None
    for block in range(span.start - offset % len(_ZEROS), span.stop, len(_ZEROS)):
        start, stop = max(block, span.start), min(block + len(_ZEROS), span.stop)
        if not _ZEROS.startswith(data[start:stop]):
            run = start if run is None else run
        elif run is not None:
            yield run, start
            run = None
    if run is not None:
        yield run, span.stop


def content_hash(folder: Path) -> str:
    """Of its files' names and bytes."""
    parts = Parts(folder, files := members_of(folder), PART_BYTES)
    hasher = hashlib.sha256(ascii([(file.path, file.size) for file in files]).encode())
    for number in parts.with_data():
        if data := parts.read(number):
            hasher.update(number.to_bytes(8))
            hasher.update(data)
    return hasher.hexdigest()
