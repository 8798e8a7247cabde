"""The actor beside the controller. It uploads what lies on that machine, so the controller's own
process never compresses or serves a byte, and it lets one host at a time build each snapshot.
"""

import asyncio
import math
import platform
from collections import OrderedDict
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from envfarm import cache
from envfarm.cache import lease
from envfarm.cache.folders import patiently
from envfarm.cluster.depot import bundle, credentials
from envfarm.cluster.depot.credentials import Credentials
from envfarm.cluster.depot.manifest import Manifest
from envfarm.cluster.depot.parts import content_hash
from envfarm.cluster.depot.ray_files import ServedFolders
from envfarm.cluster.depot.store import Store, StoreFault
from envfarm.farm.supply import BUILD_FILE


def snapshot_name(key: str) -> str:
    """One cache never sees two host kernels at once, but the store does, and KVM's state varies."""
    return f"snapshots/{cache.key(key, platform.release())}"


@dataclass
class _Claim:
    holder: str
    until: float
    ended: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Line:
    """The calls that are waiting for one name. They share what the first of them finds."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    found: Manifest | None = None
    fault: tuple[float, str] | None = None


class Keeper:
    def __init__(self, url: str, home: Path, claim_seconds: float, bound: float | None) -> None:
        """`home` is the controller's cache. A store with a `bound` is a folder that this serves."""
        self._store, self._home, self._claim_seconds = Store(url), home, claim_seconds
        self._bound = math.inf if bound is None else bound
        self._served = ServedFolders([] if bound is None else [url])
        self._credentials: Credentials = []
        self._is_open = asyncio.Event()
        self._lines: WeakValueDictionary[str, _Line] = WeakValueDictionary()
        self._claims: dict[str, _Claim] = {}
        self._unshared: set[str] = set()
        self._hashes: dict[str, str] = {}
        self._sizes: OrderedDict[str, int] = OrderedDict()
        self._stored_bytes = 0

    async def open(self, given: Credentials) -> None:
        """Ray keeps a constructor's arguments, so secrets come this way."""
        credentials.adopt(given)
        self._credentials = given
        self._is_open.set()

    async def credentials(self) -> Credentials:
        await self._is_open.wait()
        return self._credentials

    async def serve(self, folder: str) -> None:
        self._served.roots.add(folder)

    async def files(self, operation: str, path: str, *arguments: Any) -> Any:
        return await asyncio.to_thread(self._served.do, operation, path, *arguments)

    async def publish_entry(self, name: str, place: str, damaged: Collection[str] = ()) -> Manifest:
        """Of the cache's entry `KIND/KEY`. `damaged` has the stamps of uploads that are no good."""
        async with self._turn(name):
            if found := await self._stored(name, damaged) or await self._from_cache(name, place):
                return found
            # So that the controller finds it gone, and builds it again.
            await self._store.remove(f"{name}/manifest")
        raise StoreFault(f"{name} is intact neither in the store nor in the controller's cache")

    async def name_folder(self, path: Path, version: str) -> str:
        async with self._turn(version):
            if version not in self._hashes:
                self._hashes[version] = await asyncio.to_thread(content_hash, path)
        return f"folders/{self._hashes[version]}"

    async def publish_folder(
        self, name: str, path: Path, damaged: Collection[str] = ()
    ) -> Manifest:
        async with self._turn(name):
            return await self._stored(name, damaged) or await self._upload(name, path)

    async def seek(
        self, name: str, key: str, holder: str, shares_cache: bool, damaged: Collection[str]
    ) -> Manifest | None:
        """A snapshot. None tells the caller to build it, to `renew` meanwhile, and to `settle`."""
        while True:
            async with self._turn(name):
                if not (claim := self._live_claim(name)):
                    found = await self._stored(name, damaged)
                    if not (found or shares_cache) and name == snapshot_name(key):
                        found = await self._from_cache(name, f"snapshots/{key}")
                    if not (found or name in self._unshared):
                        self._claims[name] = _Claim(holder, _now() + self._claim_seconds)
                    return found
            with suppress(TimeoutError):
                async with asyncio.timeout_at(claim.until):
                    await claim.ended.wait()

    async def renew(self, name: str, holder: str) -> None:
        if (claim := self._claims.get(name)) and claim.holder == holder:
            claim.until = _now() + self._claim_seconds

    async def settle(self, name: str, holder: str, failed: bool, stored_bytes: int) -> None:
        """After a failure each host tries for itself, or they would fail one after the other."""
        (self._unshared.add if failed else self._unshared.discard)(name)
        if (claim := self._claims.get(name)) and claim.holder == holder:
            self._claims.pop(name).ended.set()
        if stored_bytes:
            await self._count(name, stored_bytes)

    def _live_claim(self, name: str) -> _Claim | None:
        if (claim := self._claims.get(name)) and claim.until <= _now():
            del self._claims[name]
        return self._claims.get(name)

    @asynccontextmanager
    async def _turn(self, name: str) -> AsyncIterator[None]:
        line, came = self._lines.setdefault(name, _Line()), _now()
        async with line.lock:
            # Or each of 500 hosts would sit out the store's retries in turn.
            if line.fault and line.fault[0] >= came:
                raise StoreFault(line.fault[1])
            try:
                yield
            except StoreFault as error:
                line.fault = _now(), str(error)
                raise

    async def _stored(self, name: str, damaged: Collection[str]) -> Manifest | None:
        await self._is_open.wait()
        if name in self._sizes:
            self._sizes.move_to_end(name)
        line = self._lines[name]
        if not line.found or line.found.stamp in damaged:
            line.found = await bundle.look_up(self._store, name)
        return line.found if line.found and line.found.stamp not in damaged else None

    async def _from_cache(self, name: str, place: str) -> Manifest | None:
        entry = await patiently(lambda: asyncio.to_thread(lease.take, self._home / place))
        if not isinstance(entry, cache.Entry):
            return None
        build = entry.path / BUILD_FILE
        return await self._upload(name, entry.path, build.read_text() if build.exists() else "")

    async def _upload(self, name: str, folder: Path, label: str = "") -> Manifest:
        manifest = await bundle.upload(self._store, name, folder, label)
        await self._count(name, manifest.stored_bytes)
        return manifest

    async def _count(self, name: str, size: int) -> None:
        """Removes the least recently used. A host that is reading one asks for it again."""
        if self._bound == math.inf:
            return
        self._stored_bytes += size - self._sizes.pop(name, 0)
        self._sizes[name] = size
        while self._stored_bytes > self._bound and len(self._sizes) > 1:
            oldest, freed = self._sizes.popitem(last=False)
            self._stored_bytes -= freed
            await self._store.remove(oldest)


def _now() -> float:
    return asyncio.get_running_loop().time()
