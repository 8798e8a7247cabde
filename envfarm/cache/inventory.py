"""What is in the cache and how much room it takes. Lists only what envfarm made."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from envfarm.cache import manifest
from envfarm.cache.folders import BUILDING, TRASH
from envfarm.cache.tree import allocated, unshared_bytes
from envfarm.scratch import LIVE

_Inode = tuple[int, int]


@dataclass(frozen=True)
class Stored:
    path: Path
    used_ns: int
    large_files: dict[_Inode, int]
    other_bytes: int


@dataclass(frozen=True)
class Inventory:
    entries: list[Stored]
    """The least recently used comes first."""
    unfinished: list[Path]
    """Builds and removals, whether under way or abandoned."""


class Usage:
    """The bytes that some entries take, with each large file counted once."""

    def __init__(self, entries: Iterable[Stored]) -> None:
        self.bytes = 0
        self._links: Counter[_Inode] = Counter()
        for entry in entries:
            self.add(entry)

    def add(self, entry: Stored) -> int:
        added = entry.other_bytes + self._unlinked_bytes(entry)
        for inode in entry.large_files:
            self._links[inode] += 1
        self.bytes += added
        return added

    def remove(self, entry: Stored) -> int:
        for inode in entry.large_files:
            self._links[inode] -= 1
        freed = entry.other_bytes + self._unlinked_bytes(entry)
        self.bytes -= freed
        return freed

    def _unlinked_bytes(self, entry: Stored) -> int:
        return sum(size for inode, size in entry.large_files.items() if not self._links[inode])


# With the last scan to go by, an entry that nobody has used since costs one system call.
_last_scan: dict[str, Stored] = {}


def scan(root: Path) -> Inventory:
    global _last_scan
    entries, unfinished = {}, []
    for kind in _folders(root, follow_symlinks=True):
        for folder in _folders(kind.path) if kind.name != LIVE else ():
            if folder.name.startswith((BUILDING, TRASH)):
                unfinished.append(Path(folder.path))
                continue
            with suppress(OSError):
                if stored := _describe(folder):
                    entries[folder.path] = stored
    _last_scan = entries
    return Inventory(sorted(entries.values(), key=lambda entry: entry.used_ns), unfinished)


def _folders(parent: Path | str, *, follow_symlinks: bool = False) -> Iterator[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(parent) as children:
        for child in children:
            with suppress(OSError):
                if child.is_dir(follow_symlinks=follow_symlinks):
                    yield child


def _describe(folder: os.DirEntry[str]) -> Stored | None:
    status = folder.stat(follow_symlinks=False)
    if (known := _last_scan.get(folder.path)) and known.used_ns == status.st_mtime_ns:
        return known
    path = Path(folder.path)
    try:
        summary = manifest.read_summary(folder.path)
    except ValueError:
        return Stored(path, status.st_mtime_ns, {}, unshared_bytes(path))
    if summary.place != manifest.place_of(path):
        return None
    overhead = allocated(status) + allocated(os.lstat(f"{folder.path}/{manifest.NAME}"))
    large_files = dict(_measure(path, summary.large_files))
    return Stored(path, status.st_mtime_ns, large_files, summary.other_bytes + overhead)


def _measure(folder: Path, names: list[str]) -> Iterator[tuple[_Inode, int]]:
    for name in names:
        with suppress(OSError):
            status = os.lstat(f"{folder}/{name}")
            yield (status.st_dev, status.st_ino), allocated(status)
