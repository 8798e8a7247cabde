"""Keeps the cache within its bound."""

import asyncio
import logging
import math
import os
from contextlib import suppress
from pathlib import Path

from envfarm.cache import inventory
from envfarm.cache.folders import Busy, Lock, discard, patiently
from envfarm.errors import InputError
from envfarm.scratch import remove_tree

_log = logging.getLogger(__name__)

_VARIABLE = "ENVFARM_CACHE_GIB"
_DEFAULT_GIB = "20"
_GIB = 1 << 30

_warned_about: set[Path] = set()


def bound() -> float:
    """In bytes."""
    text = os.environ.get(_VARIABLE) or _DEFAULT_GIB
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text) * _GIB
    raise InputError(f"{_VARIABLE}: should be a number of GiB above 0 (got {text[:80]!r})")


async def trim(root: Path, limit: float) -> None:
    """Evicts the least recently used entries that have no lease, until the rest fit."""
    size = await patiently(lambda: asyncio.to_thread(_trim, root, limit))
    if size > limit and root not in _warned_about:
        _warned_about.add(root)
        _log.warning(
            "the cache takes %.3g GiB, more than %s=%g, because all that is left is in use",
            *(size / _GIB, _VARIABLE, limit / _GIB),
        )


def sole_evictor(root: Path) -> Lock:
    """Two at once would each take the other's locks for leases, and evict too much."""
    return Lock(root.resolve())


def _trim(root: Path, limit: float) -> int:
    with sole_evictor(root):
        found = inventory.scan(root)
        usage = inventory.Usage(found.entries)
        trash = list(filter(None, map(_discard_if_free, found.unfinished)))
        for entry in found.entries:
            if usage.bytes <= limit:
                break
            if discarded := _discard_if_free(entry.path):
                trash.append(discarded)
                usage.remove(entry)
    for folder in trash:
        remove_tree(folder)
    return usage.bytes


def _discard_if_free(path: Path) -> Path | None:
    with suppress(Busy, OSError), Lock(path):
        return discard(path)
    return None
