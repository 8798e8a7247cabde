"""A node's side: it fetches what the controller has into the node's own cache."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from envfarm import cache
from envfarm.cache.building import Build
from envfarm.cluster.depot import bundle
from envfarm.cluster.depot.images import ImageRecord, Original
from envfarm.cluster.depot.keeper import Keeper
from envfarm.cluster.depot.manifest import Manifest
from envfarm.cluster.depot.parts import content_hash
from envfarm.cluster.depot.snapshots import SharedSnapshots
from envfarm.cluster.depot.store import Store
from envfarm.errors import FarmError
from envfarm.farm.images import shelf, source
from envfarm.farm.images.image import DISK, Image, file_digest, image_in
from envfarm.farm.runtime import Runtime, runtime_on
from envfarm.farm.supply import Supply
from envfarm.scratch import remove_tree

_log = logging.getLogger(__name__)

_MOST_UPLOADS_TRIED = 3

Publish = Callable[[Sequence[str]], Awaitable[Manifest]]


class Receiver:
    def __init__(self, route: tuple[Store, Keeper] | None) -> None:
        """With no route, the cluster is one machine."""
        self._route = route
        self._images: dict[str, _Shipped] = {}
        self._names: set[str] = set()
        self._folders: dict[str, cache.Entry] = {}

    def learn(self, name: str, record: ImageRecord | str) -> None:
        """What an image's name means from now on. Text says why there is no such image."""
        if isinstance(record, str):
            if name not in self._names:
                shelf.given[name] = partial(_fail, record)
            return
        shipped = self._images.setdefault(record.identity, _Shipped(self, record))
        # The controller may have had to build it again.
        shipped.record = record
        shelf.given[name] = lambda: shipped
        self._names.add(name)

    async def entry(self, original: Original) -> cache.Entry:
        """Builds differ, so one that the node made for itself may not be the same."""
        kind, key = original.place.split("/")
        if (own := await cache.peek(kind, key)) and _digest_in(own.path) == original.digest:
            return await cache.entry(kind, key, partial(self._fill_entry, original))
        key = cache.key("shipped", original.digest)
        return await cache.entry(kind, key, partial(self._fill_entry, original))

    async def folder(self, path: Path, version: str) -> Path:
        keeper = self.route[1]
        name = await keeper.name_folder(path, version)
        digest = name.partition("/")[2]
        publish = partial(keeper.publish_folder, name, path)
        fill = partial(self._fill, name, publish, lambda copy: content_hash(copy) == digest)
        self._folders[name] = await cache.entry("models", cache.key("shipped", digest), fill)
        return self._folders[name].path

    @property
    def route(self) -> tuple[Store, Keeper]:
        if not self._route:
            raise FarmError("a node of a local cluster does not see the controller's cache")
        return self._route

    async def _fill_entry(self, original: Original, folder: Path) -> None:
        def is_right(copy: Path) -> bool:
            is_image = original.place.startswith("images/")
            has_disk = not is_image or file_digest(copy / DISK) == original.digest
            return has_disk and _digest_in(copy) == original.digest

        publish = partial(self.route[1].publish_entry, original.name, original.place)
        await self._fill(original.name, publish, is_right, folder)

    async def _fill(
        self, name: str, publish: Publish, is_right: Callable[[Path], bool], folder: Path
    ) -> None:
        store = self.route[0]
        damaged: list[str] = []
        _log.info("fetching %s from the store (once)", name[:24])
        manifest = await bundle.look_up(store, name) or await publish(damaged)
        while True:
            try:
                await bundle.download(store, name, manifest, folder)
                if not await asyncio.to_thread(_passes, is_right, folder):
                    raise bundle.Damaged(f"{name} in the store {store.url} has other content")
                return
            except bundle.Damaged as error:
                damaged.append(manifest.stamp)
                if len(damaged) == _MOST_UPLOADS_TRIED:
                    raise
                _log.warning("%s; it will be replaced", error)
            await bundle.to_its_end(remove_tree, folder)
            folder.mkdir()
            manifest = await publish(damaged)


class Supplied(Supply):
    def __init__(
        self, receiver: Receiver, kernel: Original, snapshots: SharedSnapshots | None
    ) -> None:
        self._receiver, self._kernel, self._snapshots = receiver, kernel, snapshots

    async def runtime(self) -> Runtime:
        return await runtime_on(await self._receiver.entry(self._kernel))

    async def snapshot(self, key: str, build: Build) -> cache.Entry:
        get = self._snapshots.get if self._snapshots else super().snapshot
        return await get(key, build)


class _Shipped(source.Source):
    def __init__(self, receiver: Receiver, record: ImageRecord) -> None:
        self._receiver, self.record = receiver, record
        # As on the controller, so that a snapshot's key is the same as in a run on one host.
        self.identity = record.identity

    @property
    def own_digest(self) -> str:
        return self.record.identity

    async def image(self, store: source.Store) -> Image:
        record = self.record
        image = image_in(await self._receiver.entry(record.disk))
        return replace(image, **record.model_dump(exclude={"identity", "disk"}))


def _fail(cause: str) -> NoReturn:
    raise FarmError(cause)


def _digest_in(entry: Path) -> str:
    return (entry / "sha256").read_text()


def _passes(check: Callable[[Path], bool], folder: Path) -> bool:
    try:
        return check(folder)
    except FileNotFoundError:
        return False
