"""Frees disk space on request."""

import asyncio
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path

from envfarm import scratch
from envfarm.cache import inventory
from envfarm.cache.eviction import sole_evictor
from envfarm.cache.folders import Busy, Lock, discard, patiently
from envfarm.cache.tree import unshared_bytes
from envfarm.errors import FarmError
from envfarm.paths import home

COSTLY_KINDS = ("images", "kernels", "models")


class Fate(Enum):
    FREED = auto()
    IN_USE = auto()
    COSTLY = auto()
    STUCK = auto()
    """It could not be deleted."""


@dataclass(frozen=True)
class Outcome:
    fate: Fate
    kind: str | None
    """None for what a process left behind."""
    bytes: int
    trash: Path | None = None


async def clean(*, everything: bool, dry_run: bool) -> list[Outcome]:
    root = home()
    if not os.path.lexists(root):
        return []
    try:
        return await patiently(lambda: asyncio.to_thread(_clean, root, everything, dry_run))
    except OSError as error:
        raise FarmError(f"cannot clean the cache in {root}: {error.strerror}") from error


def _clean(root: Path, everything: bool, dry_run: bool) -> list[Outcome]:
    with sole_evictor(root):
        found = inventory.scan(root)
        discarded = [
            *_discard_unfinished(found.unfinished, dry_run),
            *_discard_entries(found.entries, everything, dry_run),
        ]
    # Deleting is the slow part, and other runs' builds should not wait for it.
    dead = (
        Outcome(Fate.FREED, None, unshared_bytes(area), None if dry_run else area)
        for area in scratch.dead_areas()
    )
    return [*map(_delete, discarded), *map(_delete, dead)]


def _discard_unfinished(folders: list[Path], dry_run: bool) -> Iterator[Outcome]:
    for folder in folders:
        fate, trash = _discard_if_free(folder, dry_run)
        if fate is not Fate.IN_USE:
            yield Outcome(fate, None, unshared_bytes(trash or folder), trash)


def _discard_entries(
    entries: list[inventory.Stored], everything: bool, dry_run: bool
) -> Iterator[Outcome]:
    usage, kept = inventory.Usage(entries), inventory.Usage([])
    for entry in entries:
        kind = entry.path.parent.name
        is_spared = kind in COSTLY_KINDS and not everything
        fate, trash = _discard_if_free(entry.path, dry_run or is_spared)
        if is_spared and fate is Fate.FREED:
            fate = Fate.COSTLY
        size = usage.remove(entry) if fate is Fate.FREED else kept.add(entry)
        yield Outcome(fate, kind, size, trash)


def _discard_if_free(path: Path, dry_run: bool) -> tuple[Fate, Path | None]:
    try:
        with Lock(path):
            return Fate.FREED, None if dry_run else discard(path)
    except Busy:
        return Fate.IN_USE, None
    except FileNotFoundError:
        return Fate.FREED, None
    except OSError:
        return Fate.STUCK, None


def _delete(outcome: Outcome) -> Outcome:
    if outcome.trash:
        scratch.remove_tree(outcome.trash)
        if os.path.lexists(outcome.trash):
            return replace(outcome, fate=Fate.STUCK)
    return outcome
