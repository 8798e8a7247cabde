"""Keeps a policy on the newest weights of a store that may come, go, start afresh or be damaged."""

import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from envfarm.errors import EnvfarmError, InputError, WeightsRefused
from envfarm.policy.servable import Whereabouts
from envfarm_trainer.remote.faults import Mismatch
from envfarm_trainer.store import Item, Store
from envfarm_trainer.thread import WorkerThread

_log = logging.getLogger("envfarm.serving")

_RETRY_SECONDS = 30.0


class Target(Protocol):
    """Unless it raises `Mismatch`, a load that fails leaves the old weights serving."""

    async def check(self) -> None:
        """Raises `InputError` if it could never take weights."""

    async def load_version(self, store: str, version: int, is_for_engines: bool) -> None: ...

    async def load_checkpoint(self, folder: Path, version: int) -> None: ...

    async def close(self) -> None: ...


class _Offer(NamedTuple):
    version: int
    stamp: str
    """A run that resumes gives old numbers to new weights."""
    load: Callable[[], Awaitable[None]]


class StoreFollower:
    def __init__(self, target: Target) -> None:
        self.version = 0
        self._target = target
        self._thread = WorkerThread("store")
        self._store: Store | None = None
        self._is_for_engines: bool | None = None
        self._held = self._failed = ""
        self._retry_at = 0.0
        self._has_warned = False

    async def catch_up(self, whereabouts: Whereabouts) -> None:
        if is_first := self._store is None:
            await self._target.check()
        if self._store is None or self._store.url != whereabouts.store:
            self._store, self._is_for_engines = Store(whereabouts.store, waits=()), None
        try:
            offer = await self._thread.run(self._look, self._store)
        except EnvfarmError as error:
            if is_first and isinstance(error, InputError):
                raise InputError(f"--store: {str(error).partition(': ')[2]}") from None
            self._warn(error)
            return
        if offer := offer or self._after_the_run(whereabouts):
            await self._take(offer)
        elif self._held != str(whereabouts.checkpoint):
            self._warn(f"{whereabouts.store} holds no weights {'now' if self._held else 'yet'}")

    async def close(self) -> None:
        await self._thread.close(0)
        await self._target.close()

    def _look(self, store: Store) -> _Offer | None:
        if not (items := store.items()):
            self._is_for_engines = None
            return None
        # Its delta if it has one, which is written before its full copy.
        newest = max(items, key=lambda item: (item.version, not item.is_full))
        return _Offer(newest.version, store.stamp(newest), partial(self._load, store, newest))

    def _after_the_run(self, whereabouts: Whereabouts) -> _Offer | None:
        """A run removes its store right after its last version, which its checkpoint keeps."""
        if whereabouts.checkpoint is None:
            return None
        version, folder = whereabouts.checkpoint
        load = partial(self._target.load_checkpoint, folder, version)
        return (
            _Offer(version, str(whereabouts.checkpoint), load) if version > self.version else None
        )

    async def _load(self, store: Store, item: Item) -> None:
        # Looking costs a download, and only a store that was begun again can change its kind.
        if self._is_for_engines is None or item.is_full:
            self._is_for_engines = await self._thread.run(_is_for_engines, store, item)
        await self._target.load_version(store.url, item.version, self._is_for_engines)

    async def _take(self, offer: _Offer) -> None:
        is_resting = offer.stamp == self._failed and time.monotonic() < self._retry_at
        if offer.stamp == self._held or is_resting:
            return
        try:
            await offer.load()
        except Mismatch:
            raise
        except EnvfarmError as error:
            self._failed, self._retry_at = offer.stamp, time.monotonic() + _RETRY_SECONDS
            self._is_for_engines = None
            self._warn(error)
        else:
            self.version, self._held, self._has_warned = offer.version, offer.stamp, False
            _log.info("serving version %d", offer.version)

    def _warn(self, trouble: object) -> None:
        if not self._has_warned:
            _log.warning("%s; version %d goes on serving", trouble, self.version)
        self._has_warned = True


def _is_for_engines(store: Store, item: Item) -> bool:
    """Such a store holds whole checkpoints. The other kind has only tensors, named as in memory."""
    from envfarm_trainer.deltas.format import Reader

    try:
        with store.reading(item) as file:
            return any(entry.file == "config.json" for entry in Reader(file).manifest.entries)
    except InputError as error:
        cause = f"{store.url}/{item.name}: {error}"
        raise WeightsRefused(f"cannot load version {item.version}: {cause}") from None
