"""A size-bounded cache on disk that concurrent runs share.

An entry is the folder `home()/KIND/NAME`. It is built once, appears whole and goes whole. Every
lock is an flock on a folder, so there are no lock files, and a killed process holds nothing:

- a lease is a shared lock on the entry, and removing the entry takes the exclusive one;
- a builder locks a folder beside the entry, and works inside it;
- one process at a time evicts, under a lock on `home()`.
"""

import asyncio
import hashlib
import logging
from pathlib import Path

from envfarm.cache import building, eviction, lease
from envfarm.cache.building import Build
from envfarm.cache.folders import patiently
from envfarm.cache.lease import Entry
from envfarm.errors import FarmError
from envfarm.paths import home

__all__ = ["Entry", "entry", "key", "peek"]

_log = logging.getLogger(__name__)


def key(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


async def entry(kind: str, name: str, build: Build) -> Entry:
    """If the entry is missing or damaged, `build` fills an empty folder."""
    root, bound = home(), eviction.bound()
    try:
        found, is_new = await patiently(lambda: _lease_or_build(root / kind / name, build))
        if is_new:
            await eviction.trim(root, bound)
    except OSError as error:
        raise FarmError(f"cannot write the cache in {root}: {error}") from error
    return found


async def peek(kind: str, name: str) -> Entry | None:
    """The entry, if it is there and intact. Looking does not count as a use."""
    path = home() / kind / name
    try:
        found = await patiently(lambda: asyncio.to_thread(lease.take, path, is_use=False))
    except OSError as error:
        raise FarmError(f"cannot read the cache in {home()}: {error}") from error
    return found if isinstance(found, Entry) else None


async def _lease_or_build(path: Path, build: Build) -> tuple[Entry, bool]:
    if isinstance(found := await asyncio.to_thread(lease.take, path), Entry):
        return found, False
    async with building.claim(path) as site:
        # Another builder may have finished since the first look.
        if isinstance(found := await asyncio.to_thread(lease.take, path), Entry):
            return found, False
        if found:
            _log.warning("the cache entry %s is damaged (%s); building it again", path, found.cause)
            await asyncio.to_thread(found.remove)
        return await building.build_entry(path, site, build), True
