"""The controller's side of images: each is built once, and is known by its disk's hash."""

import asyncio
import os
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated
from weakref import WeakValueDictionary

from pydantic import BaseModel, Field

from envfarm.cache.manifest import place_of
from envfarm.cluster.depot import bundle
from envfarm.cluster.depot.keeper import Keeper
from envfarm.cluster.depot.manifest import decode, encode
from envfarm.cluster.depot.store import Store
from envfarm.farm.images.image import Image
from envfarm.farm.images.shelf import Shelf
from envfarm.farm.images.source import NotBuilt, Source, building, peeking

# Each is a lease, which keeps the cache from evicting it.
_MOST_KEPT = 32
_TRUSTED_SECONDS = 60


class Original(BaseModel, frozen=True):
    """An entry in the controller's cache, and the hash in its file `sha256`."""

    place: Annotated[str, Field(pattern=r"^(images|kernels)/\w+$")]
    digest: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]

    @property
    def name(self) -> str:
        """In the store."""
        return f"{self.place.partition('/')[0]}/{self.digest}"


class ImageRecord(BaseModel, frozen=True):
    """All of an image but its disk."""

    identity: str
    disk: Original
    env: dict[str, str]
    workdir: str | None
    user: str | None
    shell: tuple[str, ...]
    warm: tuple[str, ...]


@dataclass(eq=False)
class Held:
    record: ImageRecord
    image: Image | None
    """None if only the store has it."""
    since: float = field(default_factory=time.monotonic)

    def is_good(self) -> bool:
        if self.image:
            return self.image.entry.is_intact()
        return time.monotonic() - self.since < _TRUSTED_SECONDS


class Images:
    def __init__(self, lasting: tuple[Store, Keeper] | None) -> None:
        """With a store that outlasts the run, images go there at once, and may be found there."""
        self._lasting = lasting
        self._shelf = Shelf()
        self._held: WeakValueDictionary[str, Held] = WeakValueDictionary()
        self._recent: deque[Held] = deque(maxlen=_MOST_KEPT)
        self._preparing: dict[str, asyncio.Task[Held]] = {}
        # A whole cluster's groups may each want an image at once.
        self._builders = asyncio.Semaphore(len(os.sched_getaffinity(0)))

    async def hold(self, name: str) -> Held:
        source = await self._shelf.source(name)
        if (held := self._held.get(key := source.identity)) and held.is_good():
            return held
        if key not in self._preparing:
            self._preparing[key] = asyncio.create_task(self._prepare(source))
            self._preparing[key].add_done_callback(partial(self._on_prepared, key))
        return await asyncio.shield(self._preparing[key])

    async def close(self) -> None:
        for task in self._preparing.values():
            task.cancel()
        await asyncio.gather(*self._preparing.values(), return_exceptions=True)
        self._recent.clear()

    def _on_prepared(self, key: str, task: asyncio.Task[Held]) -> None:
        del self._preparing[key]
        if not task.cancelled() and not task.exception():
            self._held[key] = task.result()
            self._recent.append(task.result())

    async def _prepare(self, source: Source) -> Held:
        try:
            await source.image(peeking)
        except NotBuilt:
            if self._lasting and (record := await _stored(self._lasting[0], source.identity)):
                return Held(record, None)
            async with self._builders:
                image = await source.image(building)
        else:
            image = await source.image(building)
        record = _record(source, image)
        if self._lasting:
            store, keeper = self._lasting
            await keeper.publish_entry(record.disk.name, record.disk.place)
            await store.put(f"sources/{source.identity}", encode(record))
        return Held(record, image)


def _record(source: Source, image: Image) -> ImageRecord:
    return ImageRecord(
        identity=source.identity,
        disk=Original(place=place_of(image.entry.path), digest=image.digest),
        env=dict(image.env),
        workdir=image.workdir,
        user=image.user,
        shell=image.shell,
        warm=image.warm,
    )


async def _stored(store: Store, identity: str) -> ImageRecord | None:
    record = decode(ImageRecord, await store.get(f"sources/{identity}"))
    return record if record and await bundle.look_up(store, record.disk.name) else None
