"""Locks on folders, and removal that looks atomic."""

import asyncio
import fcntl
import os
import secrets
import weakref
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Self, TypeVar

# These names are how envfarm tells its own leftovers from whatever else is in its home.
BUILDING = ".envfarm-building-"
TRASH = ".envfarm-trash-"

_LONGEST_PAUSE = 0.2

T = TypeVar("T")


class Busy(Exception):
    """Someone else has the folder, or has just moved it."""


class Lock:
    """Held until `release` or this object's end. Making one never waits: it raises `Busy`."""

    def __init__(self, path: Path, *, shared: bool = False) -> None:
        self.descriptor = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
        self.release = weakref.finalize(self, os.close, self.descriptor)
        # Other exit handlers may still need the descriptor, and the kernel closes it anyway.
        self.release.atexit = False
        self._status = os.fstat(self.descriptor)
        try:
            mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            fcntl.flock(self.descriptor, mode | fcntl.LOCK_NB)
            if self.is_at(path):
                return
        except BlockingIOError:
            pass
        self.release()
        raise Busy

    def is_at(self, path: Path) -> bool:
        # The open descriptor keeps the inode's number from being used again.
        try:
            return os.path.samestat(self._status, os.lstat(path))
        except OSError:
            return False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


async def patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    """Polls, because a thread that is blocked in flock cannot be cancelled."""
    pause = 0.002
    while True:
        try:
            return await attempt()
        except Busy:
            pause = min(2 * pause, _LONGEST_PAUSE)
        await asyncio.sleep(pause)


def trash_beside(path: Path) -> Path:
    return path.with_name(TRASH + secrets.token_hex(8))


def discard(path: Path) -> Path:
    """Frees the name of a folder that the caller has locked. Returns what is left to delete."""
    return path.rename(trash_beside(path))
