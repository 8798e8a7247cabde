"""Runs each group on a host with room and a pool with fresh enough weights. It imports no Ray."""

import asyncio
from collections import Counter

from envfarm.cluster.links import HostLink, HostLost, PoolLink, PoolLost
from envfarm.config import RunConfig
from envfarm.controller.group import GroupRequest
from envfarm.episode import Group


class ClusterRunner:
    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._hosts: dict[str, HostLink] = {}
        self._pools: dict[str, tuple[PoolLink, int]] = {}
        self._load: Counter[str] = Counter()
        self._needs_pool = False

    @property
    def capacity(self) -> int:
        return max(len(self._hosts), 1) * self._config.concurrency

    def add_host(self, host: HostLink) -> None:
        """It takes `concurrency` episodes at once."""
        self._hosts[host.name] = host

    def drain_host(self, name: str) -> None:
        """It gets no more groups, and finishes those that it has."""
        self._hosts.pop(name, None)

    def remove_host(self, name: str) -> None:
        """Its groups run again at once, and whatever it still returns is dropped."""
        self._hosts.pop(name, None)

    def groups_on(self, host: str) -> int:
        return self._load[host]

    def require_pools(self) -> None:
        """From now on each group needs one."""
        self._needs_pool = True

    def set_pool(self, pool: PoolLink, version: int) -> None:
        """It is up, and samples from that version or a later one. In an evaluation that is 0."""
        self._pools[pool.name] = pool, version

    def remove_pool(self, name: str) -> None:
        """It gets no more groups until it is set again."""
        self._pools.pop(name, None)

    async def run_group(self, request: GroupRequest) -> Group:
        while True:
            fresh = [pool for pool, version in self._pools.values() if version >= request.version]
            if not self._hosts or (self._needs_pool and not fresh):
                await asyncio.sleep(0.05)
                continue
            host = min(self._hosts.values(), key=lambda each: self._load[each.name])
            pool = min(fresh, key=lambda each: self._load[each.name], default=None)
            names = [host.name, *([pool.name] if pool else [])]
            self._load.update(names)
            try:
                return await host.run_group(request, pool)
            except HostLost:
                self.remove_host(host.name)
            except PoolLost:
                self.remove_pool(names[-1])
            finally:
                self._load.subtract(names)
