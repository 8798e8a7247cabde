"""Builds an entry out of sight, and gives it its name once it is whole."""

import asyncio
import ctypes
import os
import secrets
import stat
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from envfarm.cache import lease, manifest
from envfarm.cache.fingerprint import Fingerprint
from envfarm.cache.folders import BUILDING, Busy, Lock, discard
from envfarm.scratch import remove_tree

Build = Callable[[Path], Awaitable[None]]

_FILES_TO_FLUSH_SINGLY = 100
_CLOCK_TICK_NS = 10_000_000


@asynccontextmanager
async def claim(path: Path) -> AsyncIterator[Path]:
    """The sole right to build an entry, and a site to do it in. Raises `Busy` if it is taken."""
    site = path.with_name(BUILDING + path.name)
    site.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        site.mkdir()
    try:
        lock = Lock(site)
    except FileNotFoundError:
        raise Busy from None
    try:
        for abandoned in list(site.iterdir()):
            await asyncio.to_thread(remove_tree, abandoned)
        yield site
    finally:
        await _clear(site, lock)


async def build_entry(path: Path, site: Path, build: Build) -> lease.Entry:
    # A new name, because a killed builder's children may still write to the one that it had.
    folder = site / secrets.token_hex(4)
    folder.mkdir()
    await build(folder)
    files = await asyncio.to_thread(_seal, folder, path)
    # Locked first, so that it is never there to be evicted.
    lock = Lock(folder, shared=True)
    folder.rename(path)
    return lease.use(path, lock, files)


async def _clear(site: Path, lock: Lock) -> None:
    with lock:
        # On a full disk there may be no room for a new name.
        try:
            trash = discard(site)
        except OSError:
            await asyncio.to_thread(remove_tree, site)
            return
    await asyncio.to_thread(remove_tree, trash)


def _seal(folder: Path, path: Path) -> list[Fingerprint]:
    folder.chmod(folder.stat().st_mode | 0o700)
    # The builder may have linked in all of another entry's files.
    (folder / manifest.NAME).unlink(missing_ok=True)
    recorded = manifest.survey(folder, path)
    recorded.write(folder)
    _flush(folder, recorded.files)
    _outwait_mtimes(recorded.files)
    return recorded.files


def _flush(folder: Path, files: list[Fingerprint]) -> None:
    """Without this, a power cut could leave files of the right size that hold zeros."""
    if len(files) > _FILES_TO_FLUSH_SINGLY:
        with (folder / manifest.NAME).open("rb") as file:
            if ctypes.CDLL(None, use_errno=True).syncfs(file.fileno()):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return
    for name in (file.name for file in files if file.type == stat.S_IFREG):
        with suppress(PermissionError), (folder / name).open("rb") as file:
            os.fsync(file.fileno())


def _outwait_mtimes(files: list[Fingerprint]) -> None:
    """A write within the same tick of the kernel's clock would leave a file's mtime as it is."""
    age = time.time_ns() - max((file.mtime_ns for file in files), default=0)
    if 0 <= age < _CLOCK_TICK_NS:
        time.sleep((_CLOCK_TICK_NS - age) / 1e9)
