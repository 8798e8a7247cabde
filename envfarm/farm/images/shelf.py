"""Remembers sources, since every task and every episode asks for one."""

import asyncio
from collections.abc import Callable
from functools import lru_cache

from envfarm.farm.images.image_map import current_map
from envfarm.farm.images.names import source_of
from envfarm.farm.images.source import Source, version_of
from envfarm.image_names import local_path

given: dict[str, Callable[[], Source]] = {}
"""Names that another machine has resolved for this process. Their paths mean nothing here."""


def recent_source(name: str) -> Source:
    """It is read again when its own file or the map changes, and after a farm opens."""
    if name in given:
        return given[name]()
    path = local_path(name)
    return _source_as_of(name, path and version_of(path), current_map())


@lru_cache(maxsize=1024)
def _source_as_of(name: str, *versions: object) -> Source:
    return source_of(name)


class Shelf:
    """Hashes each name once, so it means one image for as long as a farm is open."""

    def __init__(self) -> None:
        _source_as_of.cache_clear()
        self._identities: dict[str, str] = {}
        self._sources: dict[str, Source] = {}
        self._reading = asyncio.Lock()

    async def source(self, name: str) -> Source:
        """Its `identity` is known. Equal sources at different paths are one object."""
        if name not in self._identities:
            async with self._reading:
                if name not in self._identities:
                    self._identities[name] = await asyncio.to_thread(self._read, name)
        return self._sources[self._identities[name]]

    def _read(self, name: str) -> str:
        source = recent_source(name)
        return self._sources.setdefault(source.identity, source).identity
