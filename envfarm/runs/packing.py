"""A finished group as bytes. A host packs it, so that the controller has little to do but write.

Encoding costs CPU time for each token, and tokens in Python lists take many times their size.
"""

import asyncio
import gc
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from envfarm.episode import Group
from envfarm.runs.episode_files import Encoded, encode
from envfarm.task import Task


@dataclass(frozen=True, slots=True)
class PackedGroup:
    id: str
    rewards: tuple[float | None, ...]
    pickled: bytes
    encoded: Encoded | None
    """What the run directory is to hold."""

    def recorded(self) -> Self:
        """All that is still needed once it has been written."""
        return replace(self, encoded=None)


AnyGroup = Group | PackedGroup


def pack(task: Task, group: Group) -> PackedGroup:
    pickled = pickle.dumps(group, pickle.HIGHEST_PROTOCOL)
    return PackedGroup(group.id, rewards_of(group), pickled, encoded(task, group))


def unpacked(group: AnyGroup) -> Group:
    whole: Group = pickle.loads(group.pickled) if isinstance(group, PackedGroup) else group
    return whole


async def unpack_all(groups: Sequence[AnyGroup]) -> list[Group]:
    """A large step takes seconds, in which hosts must still be given work."""
    if not any(isinstance(group, PackedGroup) for group in groups):
        return list(map(unpacked, groups))
    whole = []
    try:
        for group in groups:
            whole.append(unpacked(group))
            # Or the collector walks every token so far again and again, at twice the cost of this.
            gc.freeze()
            await asyncio.sleep(0)
    finally:
        gc.unfreeze()
    return whole


def encoded(task: Task, group: AnyGroup) -> Encoded:
    if isinstance(group, PackedGroup) and group.encoded:
        return group.encoded
    return encode(task.workspace, unpacked(group).episodes)


def rewards_of(group: AnyGroup) -> tuple[float | None, ...]:
    """Of each episode, with None for an error."""
    if isinstance(group, PackedGroup):
        return group.rewards
    return tuple(episode.reward for episode in group.episodes)
