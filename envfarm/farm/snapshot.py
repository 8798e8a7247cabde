"""Snapshots: saved machines that clones are restored from."""

import os
import tempfile
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from envfarm import cache
from envfarm.errors import FarmError, GuestError
from envfarm.farm.backends.protocol import MachineSpec, SavedState
from envfarm.files import Tree
from envfarm.paths import home


@dataclass(frozen=True)
class Snapshot:
    """Pass it to `Farm.restore`. Its fields are not public."""

    spec: MachineSpec
    state: SavedState
    workspace: Tree = field(default_factory=dict, repr=False)
    """Written after each restore, so that all the tasks of an image share its memory."""


async def cached_snapshot(
    spec: MachineSpec, identity: object, build: Callable[[SavedState], Awaitable[None]]
) -> Snapshot:
    def state_in(folder: Path) -> SavedState:
        return SavedState(folder / "memory", folder / "devices")

    async def fill(folder: Path) -> None:
        try:
            await build(state_in(folder))
        except GuestError as error:
            raise FarmError(f"cannot make a snapshot: {error}") from error

    folder = await cache.entry("snapshots", cache.key(identity, spec.memory_mib), fill)
    return Snapshot(spec, state_in(folder))


def scratch_snapshot(spec: MachineSpec) -> Snapshot:
    """An empty snapshot in nameless files, which vanish with this object or this process."""
    files = [tempfile.TemporaryFile(dir=home()) for _ in range(2)]  # noqa: SIM115
    state = SavedState(*(Path(f"/proc/{os.getpid()}/fd/{file.fileno()}") for file in files))
    for file in files:
        weakref.finalize(state, file.close)
    return Snapshot(spec, state)
