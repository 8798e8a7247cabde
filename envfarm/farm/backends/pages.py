"""The pages of a guest's memory that differ from the file that it was restored from.

They are stored as a count of runs, each run's offset and length, the runs' bytes and a CRC-32.
"""

import errno
import mmap
import os
import re
import zlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from envfarm.farm.backends.sparse import Run

_PIECE_BYTES = 1 << 20
_ENTRY_BYTES = 8
# The top byte of a pagemap entry: present or swapped, and not a page of the file.
_IS_PRIVATE = bytes(bool(top & 0xC0 and not top & 0x20) for top in range(256))


def mapped_at(pid: int, file: Path) -> int:
    """The address at which a process has mapped the file."""
    pattern = rb"^(\w+)-\w+ rw-p 0+ \S+ %d " % file.stat().st_ino
    if found := re.search(pattern, Path(f"/proc/{pid}/maps").read_bytes(), re.MULTILINE):
        return int(found[1], 16)
    raise OSError(errno.ESRCH, "The VMM has not mapped its guest's memory")


def private_runs(pid: int, address: int, size: int) -> list[Run]:
    """What the process has written in a copy-on-write mapping."""
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        wanted, first = (n // mmap.PAGESIZE * _ENTRY_BYTES for n in (size, address))
        entries = _read(pagemap.fileno(), wanted, first)
    flags = entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].translate(_IS_PRIVATE)
    spans = (run.span() for run in re.finditer(b"\1+", flags))
    return [(start * mmap.PAGESIZE, (end - start) * mmap.PAGESIZE) for start, end in spans]


def save(runs: list[Run], source: Path, origin: int, pages: Path) -> None:
    """Offsets count from `origin` in the source, which may be a process's /proc/PID/mem."""
    with source.open("rb", buffering=0) as memory, pages.open("wb", _PIECE_BYTES) as file:
        table = array("Q", chain.from_iterable(runs))
        file.write(array("Q", [len(runs)]) + table)
        checksum = zlib.crc32(table)
        for offset, length in _pieces(runs):
            file.write(data := _read(memory.fileno(), length, origin + offset))
            checksum = zlib.crc32(data, checksum)
        file.write(checksum.to_bytes(4))


def apply(pages: Path, target: Path, origin: int = 0) -> None:
    with pages.open("rb", _PIECE_BYTES) as file, target.open("r+b", buffering=0) as memory:
        table = array("Q")
        try:
            table.fromfile(file, 1)
            table.fromfile(file, 2 * table.pop())
        except (EOFError, ValueError, MemoryError, OverflowError):
            raise _damaged(pages) from None
        checksum = zlib.crc32(table)
        for offset, length in _pieces(zip(table[::2], table[1::2], strict=True)):
            if len(data := file.read(length)) != length:
                raise _damaged(pages)
            checksum = zlib.crc32(data, checksum)
            while data:
                written = os.pwrite(memory.fileno(), data, origin + offset)
                data, offset = data[written:], offset + written
        if file.read(4) != checksum.to_bytes(4):
            raise _damaged(pages)


def _pieces(runs: Iterable[Run]) -> Iterator[Run]:
    for start, length in runs:
        for offset in range(start, start + length, _PIECE_BYTES):
            yield offset, min(_PIECE_BYTES, start + length - offset)


def _read(descriptor: int, size: int, offset: int) -> bytes:
    if len(data := os.pread(descriptor, size, offset)) != size:
        raise OSError(errno.EIO, "The guest's memory went away while it was read")
    return data


def _damaged(pages: Path) -> OSError:
    return OSError(errno.EIO, "The saved pages are damaged", str(pages))
