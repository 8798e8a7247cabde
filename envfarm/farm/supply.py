"""Where a farm gets its runtime and its snapshots. On a cluster, other machines make them too."""

from envfarm import cache
from envfarm.cache.building import Build
from envfarm.farm.runtime import Runtime, get_runtime

BUILD_FILE = ".build"
"""In each snapshot. It tells two builds of one key apart."""


class Supply:
    async def runtime(self) -> Runtime:
        return await get_runtime()

    async def snapshot(self, key: str, build: Build) -> cache.Entry:
        return await cache.entry("snapshots", key, build)
