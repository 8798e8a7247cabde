"""Folders for what lives no longer than this process: VMs' disks, forks and hibernated memory.

They lie beside the cache, so that its files can be linked into them. Each process locks its own
area. After a SIGKILL the lock is free, and the next sweep removes what was left.
"""

import fcntl
import itertools
import os
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from envfarm.paths import home

LIVE = "live"
# Marks an area as envfarm's, in case its home holds other things too.
_SUFFIX = ".envfarm"

_serial = itertools.count()


class Scratch:
    """A private folder. It goes with `remove`, with this object, or when Python exits."""

    def __init__(self) -> None:
        if not _own_area(parent := home() / LIVE, os.getpid()).exists():
            # The cache was deleted between two farms.
            _own_area.cache_clear()
        self.path = _own_area(parent, os.getpid()) / str(next(_serial))
        self.path.mkdir()
        self.remove = weakref.finalize(self, _remove_if_ours, self.path, os.getpid())


def sweep() -> None:
    """Removes the areas of processes that have died."""
    for area in dead_areas():
        remove_tree(area)


def dead_areas() -> Iterator[Path]:
    """Each is locked until the next is asked for."""
    for area in (home() / LIVE).glob(f"[0-9]*-*{_SUFFIX}"):
        try:
            descriptor = _lock(area)
        except OSError:
            continue
        try:
            yield area
        finally:
            os.close(descriptor)


def remove_tree(path: Path) -> None:
    """Also removes folders that a sandbox made unreadable, or nested too deep for Python."""
    with suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    if os.path.isdir(path) and not os.path.islink(path):
        for program in (("chmod", "-R", "u+rwX"), ("rm", "-rf")):
            with suppress(OSError):
                subprocess.run([*program, "--", path], stderr=subprocess.DEVNULL, check=False)


@cache
def _own_area(parent: Path, pid: int) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    while True:
        area = Path(tempfile.mkdtemp(prefix=f"{pid}-", suffix=_SUFFIX, dir=parent))
        # Another process's sweep can take the folder before it is locked.
        with suppress(BlockingIOError, FileNotFoundError):
            _lock(area)
            if area.exists():
                weakref.finalize(_own_area, _remove_if_ours, area, pid)
                return area


def _lock(area: Path) -> int:
    descriptor = os.open(area, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove_if_ours(path: Path, owner: int) -> None:
    """A forked child inherits the finalizers."""
    if os.getpid() == owner:
        remove_tree(path)
