"""Leases on entries, and the checks that an entry passes to get one."""

import os
import stat
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from envfarm.cache import manifest
from envfarm.cache.fingerprint import Fingerprint
from envfarm.cache.folders import Lock, discard
from envfarm.scratch import remove_tree

_WATCHED_FILES = 32


class Entry:
    """A lease on a cache folder: no process evicts or cleans it while this object lives."""

    def __init__(self, path: Path, lock: Lock, files: list[Fingerprint]) -> None:
        self.path = path
        self._lock = lock
        self._watched = files if len(files) <= _WATCHED_FILES else _largest_at_top(files)
        self._is_damaged = False

    def is_intact(self) -> bool:
        """Whether its files are still as they were built. Quick enough for each use.

        Of an entry with over 32 files, only the 32 largest at its top level are checked.
        A file with a new mtime is read once, to decide.
        """
        if self._is_damaged or not self._lock.is_at(self.path):
            return False
        try:
            self._is_damaged = _first_fault(self.path, self._watched) is not None
        except OSError:
            return False
        return not self._is_damaged


@dataclass(frozen=True)
class Damage:
    path: Path
    cause: str
    lock: Lock
    """Shared, so that stale leases are no obstacle while evictors are kept away."""

    def remove(self) -> None:
        with self.lock:
            remove_tree(discard(self.path))


_in_use: weakref.WeakValueDictionary[Path, Entry] = weakref.WeakValueDictionary()


def take(path: Path, *, is_use: bool = True) -> Entry | Damage | None:
    """Checks every file. None if there is no such entry."""
    try:
        lock = Lock(path, shared=True)
    except FileNotFoundError:
        return None
    try:
        recorded = manifest.read(path)
    except (FileNotFoundError, ValueError):
        return Damage(path, "its manifest is missing or garbled", lock)
    mtimes = [file.mtime_ns for file in recorded.files]
    if cause := _first_fault(path, recorded.files):
        return Damage(path, cause, lock)
    if not is_use:
        return Entry(path, lock, recorded.files)
    if mtimes != [file.mtime_ns for file in recorded.files]:
        recorded.replace(path, lock.descriptor)
    return use(path, lock, recorded.files)


def use(path: Path, lock: Lock, files: list[Fingerprint]) -> Entry:
    """A process's users of an entry share one lease, or they would run out of descriptors."""
    _mark_used(lock)
    if (held := _in_use.get(path)) and held.is_intact():
        return held
    entry = _in_use[path] = Entry(path, lock, files)
    # An entry that a long run held was in use until the end of that run.
    weakref.finalize(entry, _mark_used, lock)
    return entry


def _mark_used(lock: Lock) -> None:
    now = time.time_ns()
    with suppress(OSError):
        os.utime(lock.descriptor, ns=(now, now))


def _first_fault(path: Path, files: list[Fingerprint]) -> str | None:
    folder = str(path)
    return next(filter(None, (file.fault(folder) for file in files)), None)


def _largest_at_top(files: list[Fingerprint]) -> list[Fingerprint]:
    top = (file for file in files if "/" not in file.name)
    return sorted(top, key=lambda file: (file.type == stat.S_IFREG, file.size))[-_WATCHED_FILES:]
