"""Decides which group runs next, on which host and with which pool. It is free of I/O.

A decision looks at the head of a few heaps, and never at every host or waiting group.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from envfarm.cluster.ranking import Ranking, T

# A host is sent twice what fills it, so that it never waits for the controller to hear of room.
DEPTH = 2
_HOSTS_A_SNAPSHOT = 4
_MOST_SNAPSHOTS = 200_000


@dataclass(eq=False, slots=True)
class Job:
    """A group. Of those with the same `due`, the lowest `number` goes first."""

    number: int
    due: int
    version: int
    size: int
    """Its episodes that have yet to end, as far as is known."""
    snapshot: int
    host: str | None = None
    pool: str | None = None


class Lack(NamedTuple):
    """What waiting groups need and cannot get by waiting their turn."""

    version: int | None
    """A pool with these weights. None stands for a host."""


@dataclass(slots=True)
class _Host:
    load: int = 0
    jobs: dict[Job, None] = field(default_factory=dict)
    snapshots: Counter[int] = field(default_factory=Counter)
    """Those of its jobs."""


@dataclass(slots=True)
class _Spread:
    """New weights on their way round. The first pool to have them must not get all their groups."""

    older: int
    coming: set[str]
    """The pools that were up to date until now, whose share of those groups is held back."""
    started: int = 0


class Placement:
    def __init__(self, concurrency: int) -> None:
        self.needs_pool = False
        self.running = 0
        self._concurrency = concurrency
        self._hosts: dict[str, _Host] = {}
        self._open: Ranking[str] = Ranking()
        self._open_load = 0
        self._cached: OrderedDict[int, tuple[str, ...]] = OrderedDict()
        self._pool_versions: dict[str, int] = {}
        self._pool_loads: Counter[str] = Counter()
        # By version, of which the staleness bound keeps few in use.
        self._pools: defaultdict[int, Ranking[str]] = defaultdict(Ranking)
        self._waiting: defaultdict[int, Ranking[Job]] = defaultdict(Ranking)
        self._spread = _Spread(0, set())

    @property
    def hosts(self) -> int:
        """Those that take groups."""
        return len(self._open)

    @property
    def draining(self) -> int:
        return len(self._hosts) - len(self._open)

    @property
    def pools(self) -> dict[str, int]:
        return dict(self._pool_versions)

    @property
    def waiting(self) -> int:
        return sum(map(len, self._waiting.values()))

    def jobs_on(self, name: str) -> list[Job]:
        return list(self._hosts[name].jobs) if name in self._hosts else []

    def is_in_use(self, name: str) -> bool:
        return name in self._open or bool(self.jobs_on(name))

    def add_host(self, name: str) -> None:
        if name not in self._open:
            host = self._hosts.setdefault(name, _Host())
            self._open.put(name, host.load)
            self._open_load += host.load

    def drain_host(self, name: str) -> None:
        if name in self._open:
            self._open.discard(name)
            self._open_load -= self._hosts[name].load

    def remove_host(self, name: str) -> list[Job]:
        """Its jobs, which are then neither running nor waiting."""
        self.drain_host(name)
        for job in (jobs := self.jobs_on(name)):
            self.release(job)
        self._hosts.pop(name, None)
        return jobs

    def set_pool(self, name: str, version: int) -> bool:
        """True if groups are now held back for other pools, until `end_spread` at the latest."""
        newest = max(self._pools, default=version)
        if is_first := version > newest and name in self._pool_versions:
            self._spread = _Spread(newest, set(self._pools[newest]))
        self.remove_pool(name)
        self._pool_versions[name] = version
        self._pools[version].put(name, self._pool_loads[name])
        return is_first and bool(self._spread.coming)

    def end_spread(self) -> None:
        self._spread.coming.clear()

    def remove_pool(self, name: str) -> None:
        self._spread.coming.discard(name)
        if (version := self._pool_versions.pop(name, None)) is not None:
            self._pools[version].discard(name)
            if not self._pools[version]:
                del self._pools[version]

    def submit(self, job: Job) -> None:
        self._waiting[job.version].put(job, job.due, job.number)

    def release(self, job: Job) -> None:
        """It runs or waits no longer. Doing so twice is harmless."""
        if job.host is not None:
            self._charge(job, job.host, -1)
            job.host = job.pool = None
        elif (queue := self._waiting.get(job.version)) is not None:
            queue.discard(job)
            if not queue:
                del self._waiting[job.version]

    def resize(self, job: Job, size: int) -> None:
        """Of one that is running."""
        if size != job.size:
            self._add_load(job, size - job.size)
            job.size = size

    def assign(self) -> Iterator[Job]:
        """The waiting jobs that can start now, most urgent first, each with its host and pool."""
        while self._has_room() and (job := self._most_urgent()):
            self.release(job)
            job.host, job.pool = self._host_for(job), self._pool_for(job)
            self._charge(job, job.host, 1)
            self._remember(job.snapshot, job.host)
            self._spread.started += job.version > self._spread.older
            yield job

    def lack(self) -> Lack | None:
        if self._waiting and not self._open:
            return Lack(None)
        unserved = [version for version in self._waiting if not self._is_served(version)]
        return Lack(min(unserved)) if unserved else None

    def _is_served(self, version: int) -> bool:
        return not self.needs_pool or any(held >= version for held in self._pools)

    def _is_held_back(self, version: int) -> bool:
        spread = self._spread
        if not spread.coming or version <= spread.older:
            return False
        ready = sum(len(pools) for held, pools in self._pools.items() if held >= version)
        return spread.started * len(spread.coming) >= len(self._waiting[version]) * ready

    def _has_room(self) -> bool:
        """It is counted over all hosts, so that a full cluster still has a choice of them."""
        return bool(self._open) and (
            self._open_load < DEPTH * self._concurrency * len(self._open)
            or self._hosts[self._open.first()].load < self._concurrency
        )

    def _most_urgent(self) -> Job | None:
        heads = (
            queue.first()
            for version, queue in self._waiting.items()
            if self._is_served(version) and not self._is_held_back(version)
        )
        return min(heads, key=lambda job: (job.due, job.number), default=None)

    def _host_for(self, job: Job) -> str:
        emptiest = self._open.first()
        # No group queues for a cache's sake while another host could start it at once.
        is_free = self._hosts[emptiest].load + job.size <= self._concurrency
        most = self._concurrency * (1 if is_free else DEPTH + 1) - job.size
        # A snapshot that is wanted twice at once is worth having on one more host.
        warm = (
            name
            for name in self._cached.get(job.snapshot, ())
            if name in self._open
            and self._hosts[name].load <= most
            and job.snapshot not in self._hosts[name].snapshots
        )
        return min(warm, key=lambda name: self._hosts[name].load, default=emptiest)

    def _pool_for(self, job: Job) -> str | None:
        fresh = (pools.first() for held, pools in self._pools.items() if held >= job.version)
        return min(fresh, key=self._pool_loads.__getitem__, default=None)

    def _charge(self, job: Job, name: str, sign: int) -> None:
        host = self._hosts[name]
        self.running += sign
        _count(host.snapshots, job.snapshot, sign)
        if sign > 0:
            host.jobs[job] = None
        else:
            del host.jobs[job]
        self._add_load(job, sign * job.size)

    def _add_load(self, job: Job, episodes: int) -> None:
        assert job.host is not None
        host = self._hosts[job.host]
        host.load += episodes
        if job.host in self._open:
            self._open.put(job.host, host.load)
            self._open_load += episodes
        if job.pool is not None:
            _count(self._pool_loads, job.pool, episodes)
            if (version := self._pool_versions.get(job.pool)) is not None:
                self._pools[version].put(job.pool, self._pool_loads[job.pool])

    def _remember(self, snapshot: int, name: str) -> None:
        others = (other for other in self._cached.pop(snapshot, ()) if other != name)
        self._cached[snapshot] = (name, *others)[:_HOSTS_A_SNAPSHOT]
        if len(self._cached) > _MOST_SNAPSHOTS:
            self._cached.popitem(last=False)


def _count(counter: Counter[T], key: T, change: int) -> None:
    counter[key] += change
    if not counter[key]:
        del counter[key]
