"""The controller's side."""

import asyncio
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self

from envfarm import cache, plugins
from envfarm.cache import eviction
from envfarm.cache.manifest import place_of
from envfarm.cluster.depot import bundle, credentials
from envfarm.cluster.depot.address import DepotAddress, Parcel, Shipment, served_folder
from envfarm.cluster.depot.images import Held, ImageRecord, Images, Original
from envfarm.cluster.depot.keeper import Keeper
from envfarm.cluster.depot.keeper_link import start_keeper
from envfarm.cluster.depot.manifest import members_of
from envfarm.cluster.depot.ray_files import PROTOCOL
from envfarm.cluster.depot.store import LAYOUT, Store, StoreFault
from envfarm.cluster.session import Session
from envfarm.config import RunConfig
from envfarm.errors import EnvfarmError, FarmError, InputError
from envfarm.farm.runtime import get_kernel
from envfarm.inputs import unreadable
from envfarm.paths import home
from envfarm.runs.weight_store import is_url
from envfarm.scratch import Scratch
from envfarm.task import Task

_log = logging.getLogger(__name__)

_CARD = b"A run of envfarm uses this folder, and removes it when it ends.\n"
_QUICK_WAITS = (0.5,)
_QUICK_SECONDS = 15


class Depot:
    def __init__(self, config: RunConfig, address: DepotAddress, store: Store) -> None:
        self.address = address
        self._config, self._store = config, store
        self._images = Images(self._lasting)
        self._kernel: cache.Entry | None = None
        self._serving: list[asyncio.Task[None]] = []

    @classmethod
    @asynccontextmanager
    async def open(cls, session: Session, config: RunConfig) -> AsyncIterator[Self]:
        assert config.cluster
        cluster, weights = config.cluster, config.train.weights.store if config.train else None
        url = await check_store(cluster.store) if cluster.store else None
        async with AsyncExitStack() as stack:
            own = Scratch()
            stack.callback(own.remove)
            name, folder, keeper = secrets.token_hex(8), str(own.path), None
            if url or cluster.address != "local":
                bound = None if url else eviction.bound()
                settings = (url or folder, home(), cluster.lease_seconds, bound)
                given = credentials.gather([url, weights])
                keeper = await stack.enter_async_context(
                    start_keeper(session, name, settings, given)
                )
            address = DepotAddress(
                id=name,
                node=session.home,
                marker=str(own.path.relative_to(home())),
                url=url or f"{PROTOCOL}://{name}{folder}",
                keeper=keeper,
                is_lasting=bool(url),
                claim_seconds=cluster.lease_seconds,
            )
            depot = cls(config, address, Store(url or folder))
            stack.push_async_callback(depot._close)
            if url:
                await depot._store.put(address.card, _CARD)
            yield depot

    async def send_runtime(self) -> None:
        """Before `address` goes to a host. Pools and trainers need no kernel."""
        self._kernel = entry = await get_kernel()
        kernel = Original(place=place_of(entry.path), digest=(entry.path / "sha256").read_text())
        self.address = replace(self.address, kernel=kernel)

    async def send_task(self, task: Task) -> Shipment:
        """An image that cannot be made costs only its episodes, as on one host."""
        images: dict[str, ImageRecord | str] = {}
        held: list[Held] = []
        for name in dict.fromkeys(self._image_names(task)):
            try:
                held.append(await self._images.hold(name))
                images[name] = held[-1].record
            except (EnvfarmError, OSError) as error:
                images[name] = str(error)
        return Shipment(task, images, tuple(held))

    async def send_folder(self, path: Path) -> Parcel:
        """It is read only when another node asks for it, so it must stay."""
        try:
            return Parcel(path := path.absolute(), await asyncio.to_thread(_version, path))
        except OSError as error:
            raise unreadable(path, error) from None

    async def receive_folder(self, parcel: Parcel, target: Path) -> None:
        """Adds the files to `target` once all are here and checked. The parcel is then gone."""
        try:
            target.mkdir(parents=True, exist_ok=True)
            if parcel.name is None:
                await bundle.to_its_end(_move, parcel.path, target)
                return
            store = self._store
            if not (manifest := await bundle.look_up(store, parcel.name)):
                raise bundle.Damaged(f"{parcel.name} is missing from the store {store.url}")
            with tempfile.TemporaryDirectory(dir=target, prefix=".arriving-") as draft:
                await bundle.download(store, parcel.name, manifest, Path(draft))
                await bundle.to_its_end(_move, Path(draft), target)
        except OSError as error:
            raise FarmError(f"cannot write {target}: {error}") from None
        await self._remove(parcel.name)

    def share_store(self, local: str) -> str:
        """The weight store for all nodes. Each opens it by what `DepotAddress.reach` returns."""
        address, train, cluster = self.address, self._config.train, self._config.cluster
        assert cluster
        local = local if is_url(local) else os.path.abspath(os.path.expanduser(local))
        if is_url(local) or (train and train.weights.store) or not address.keeper:
            return local
        if address.is_lasting:
            return f"{address.url}/{LAYOUT}/runs/{address.id}/weights"
        if not (cluster.pools or cluster.trainer):
            return local
        self._serving.append(asyncio.create_task(address.keeper.serve(local)))
        return f"{PROTOCOL}://{address.id}{local}"

    def nearby(self, url: str) -> str:
        """That weight store, for the controller's own process and its children."""
        return served_folder(url) if url.startswith(f"{PROTOCOL}://") else url

    @property
    def _lasting(self) -> tuple[Store, Keeper] | None:
        keeper = self.address.keeper
        return (self._store, keeper) if keeper and self.address.is_lasting else None

    def _image_names(self, task: Task) -> Iterator[str]:
        yield task.image
        if (agent := task.agent or self._config.harness.agent) and agent.image:
            yield agent.image
        for spec in task.graders:
            kind = plugins.load("graders", "grader", spec.type)
            if hasattr(kind, "other_images"):
                yield from kind.model_validate(spec.model_extra).other_images(task)

    async def _remove(self, name: str) -> None:
        try:
            await _quick(self._store.url).remove(name)
        except StoreFault as error:
            _log.warning("cannot remove %s: %s", name, error)

    async def _close(self) -> None:
        for task in self._serving:
            task.cancel()
        await asyncio.gather(*self._serving, return_exceptions=True)
        await self._images.close()
        self._kernel = None
        if self.address.is_lasting:
            await self._remove(f"runs/{self.address.id}")


async def check_store(given: str) -> str:
    """The URL for all nodes. Raises `InputError` unless it can be written, read and cleaned."""
    path = given.removeprefix("file://")
    url = given.rstrip("/") if is_url(path) else os.path.abspath(os.path.expanduser(path))
    store, probe = _quick(url), f"runs/{secrets.token_hex(8)}"
    try:
        await store.put(f"{probe}/probe", _CARD)
        if await store.get(f"{probe}/probe") != _CARD:
            raise StoreFault(f"the store {url} does not give back what it was given")
        await store.remove(probe)
        # Without the right to list, S3 refuses a missing object as it would a forbidden one.
        await store.get(f"{probe}/probe")
    except StoreFault as error:
        raise InputError(f"cluster.store: {error}") from None
    return url


def _quick(url: str) -> Store:
    return Store(url, _QUICK_WAITS, _QUICK_SECONDS)


def _version(folder: Path) -> str:
    files = members_of(folder)
    return cache.key(str(folder), [(f, (folder / f.path).stat().st_mtime_ns) for f in files])


def _move(source: Path, target: Path) -> None:
    for file in members_of(source):
        (target / file.path).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source / file.path, target / file.path)
