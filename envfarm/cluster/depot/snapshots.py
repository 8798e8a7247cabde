"""One host of a type builds each snapshot, and the others fetch it.

The store's build wins over one that a host has from before, because the key of a task's snapshot
names the build that it was made from. If the store fails, each host builds its own.
"""

import asyncio
import logging
import secrets
import time
from contextlib import suppress
from functools import partial

from envfarm import cache
from envfarm.cache.building import Build
from envfarm.cluster.depot import bundle
from envfarm.cluster.depot.keeper import Keeper, snapshot_name
from envfarm.cluster.depot.manifest import Manifest
from envfarm.cluster.depot.store import Store, StoreFault
from envfarm.errors import FarmError
from envfarm.farm.supply import BUILD_FILE

_log = logging.getLogger(__name__)

_MOST_UPLOADS_TRIED = 3
_PAUSE_SECONDS = 300
_SETTLE_SECONDS = 5


class SharedSnapshots:
    def __init__(
        self, store: Store, keeper: Keeper, claim_seconds: float, shares_cache: bool, uploads: bool
    ) -> None:
        self._store, self._keeper, self._claim_seconds = store, keeper, claim_seconds
        self._shares_cache, self._uploads = shares_cache, uploads
        self._alone_until = 0.0

    async def get(self, key: str, build: Build) -> cache.Entry:
        name, holder = snapshot_name(key), secrets.token_hex(8)
        damaged: list[str] = []
        while time.monotonic() >= self._alone_until and len(damaged) < _MOST_UPLOADS_TRIED:
            try:
                found = await self._keeper.seek(name, key, holder, self._shares_cache, damaged)
                if found:
                    return await self._fetch(name, key, found)
            except bundle.Damaged as error:
                assert found
                _log.warning("%s; it will be replaced", error)
                damaged.append(found.stamp)
            except StoreFault as error:
                self._go_alone(error)
            else:
                return await self._build(name, key, holder, build)
        return await cache.entry("snapshots", key, build)

    async def _fetch(self, name: str, key: str, found: Manifest) -> cache.Entry:
        fill = partial(bundle.download, self._store, name, found)
        entry = await cache.entry("snapshots", key, fill)
        if _build_of(entry) == found.label:
            return entry
        return await cache.entry("snapshots", cache.key(key, found.label), fill)

    async def _build(self, name: str, key: str, holder: str, build: Build) -> cache.Entry:
        renewing = asyncio.create_task(self._keep_renewing(name, holder))
        failed, stored_bytes = False, 0
        try:
            entry = await cache.entry("snapshots", key, build)
            try:
                if self._uploads:
                    sent = await bundle.upload(self._store, name, entry.path, _build_of(entry))
                    stored_bytes = sent.stored_bytes
            except StoreFault as error:
                failed = True
                self._go_alone(error)
            return entry
        except Exception:
            failed = True
            raise
        finally:
            renewing.cancel()
            # If this is lost, the claim runs out.
            with suppress(FarmError, TimeoutError):
                async with asyncio.timeout(_SETTLE_SECONDS):
                    await self._keeper.settle(name, holder, failed, stored_bytes)

    async def _keep_renewing(self, name: str, holder: str) -> None:
        while True:
            await asyncio.sleep(self._claim_seconds / 4)
            with suppress(FarmError):
                await self._keeper.renew(name, holder)

    def _go_alone(self, error: StoreFault) -> None:
        _log.warning("%s; this host makes its own snapshots for a while", error)
        self._alone_until = time.monotonic() + _PAUSE_SECONDS


def _build_of(entry: cache.Entry) -> str:
    return (entry.path / BUILD_FILE).read_text()
