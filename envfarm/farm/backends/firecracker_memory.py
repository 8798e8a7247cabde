"""A clone's changed pages. Firecracker maps a large guest's memory in parts, and each has a file.

They are read from the process and written back into the next one, so that forks and woken guests
go on sharing the memory file. Firecracker itself loads only a file that has every page.
"""

import errno
import re
from pathlib import Path
from typing import NamedTuple

from envfarm.farm.backends import pages, sparse

_MAPPING = re.compile(rb"^(\w+)-(\w+) rw-p (\w+) .*/memory$", re.MULTILINE)


class _Part(NamedTuple):
    address: int
    offset: int
    size: int


def files(folder: Path) -> list[Path]:
    return list(folder.glob("pages-*"))


def save(pid: int, folder: Path) -> None:
    for name, (address, offset, size) in _parts(pid).items():
        runs = [(offset + start, n) for start, n in pages.private_runs(pid, address, size)]
        pages.save(runs, Path(f"/proc/{pid}/mem"), address - offset, folder / name)


def apply(folder: Path, pid: int) -> None:
    parts = _parts(pid)
    if parts.keys() != {file.name for file in files(folder)}:
        raise OSError(errno.EIO, "The saved pages do not fit the guest's memory")
    for name, (address, offset, _) in parts.items():
        pages.apply(folder / name, Path(f"/proc/{pid}/mem"), address - offset)


def merge(base: Path, folder: Path) -> None:
    """Replaces the folder's pages with a memory file of its own."""
    sparse.copy(base, folder / "memory")
    for file in files(folder):
        pages.apply(file, folder / "memory")
        file.unlink()


def _parts(pid: int) -> dict[str, _Part]:
    found = _MAPPING.findall(Path(f"/proc/{pid}/maps").read_bytes())
    if not (rows := [[int(number, 16) for number in row] for row in found]):
        raise OSError(errno.ESRCH, "The VMM has not mapped its guest's memory")
    return {f"pages-{offset}": _Part(start, offset, end - start) for start, end, offset in rows}
