"""Runs each group on a host with room and a pool with fresh enough weights. It imports no Ray."""

import asyncio
import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Literal, NamedTuple

from envfarm.cluster.links import HostLink, HostLost, PoolLink, PoolLost
from envfarm.cluster.placement import Job, Lack, Placement
from envfarm.config import RunConfig
from envfarm.controller.group import GroupRequest
from envfarm.episode import Episode, Group, Status
from envfarm.errors import FarmError
from envfarm.farm.provision import needs_own_snapshot
from envfarm.runs.packing import AnyGroup
from envfarm.task import Task

_log = logging.getLogger(__name__)

_Loss = Literal["host", "pool"]
# A group may be what kills them. But machines that die together are noticed one by one, so a group
# that does no harm can meet a few.
MOST_LOSSES: dict[_Loss, int] = {"host": 5, "pool": 10}
# So that a short break in the way to the only pool does not use up a group's tries.
_POOL_PAUSE_SECONDS = 2.0
# How long after the first a pool may get new weights, and still have its share of their groups.
SPREAD_SECONDS = 5.0


class ClusterStatus(NamedTuple):
    hosts: int
    """Those that take groups."""
    draining: int
    hosts_lost: int
    """So far. One that had drained does not count."""
    pools: dict[str, int]
    """The version of each that takes groups."""
    running: int
    """Groups, as are the rest. The last three are totals."""
    waiting: int
    finished: int
    run_again: int
    given_up: int


@dataclass(eq=False)
class _Attempt:
    request: GroupRequest
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    """The call has ended, or nobody waits for it any more."""
    call: asyncio.Task[AnyGroup] | None = None
    host: str = ""
    pool: "_Pool | None" = None
    failure: Exception | None = None


@dataclass(eq=False)
class _Pool:
    """Made afresh whenever there is news of a pool."""

    link: PoolLink
    version: int


class ClusterRunner:
    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._patience = config.cluster.outage_seconds if config.cluster else 0.0
        self._placement = Placement(config.concurrency)
        self._hosts: dict[str, HostLink] = {}
        self._pools: dict[str, _Pool] = {}
        self._attempts: dict[Job, _Attempt] = {}
        self._calls: set[asyncio.Task[AnyGroup]] = set()
        self._numbers = count()
        self._totals: Counter[str] = Counter()
        self._lack: Lack | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._spread_ends: asyncio.TimerHandle | None = None
        self._failure: Exception | None = None

    @property
    def capacity(self) -> int:
        # A group is never split, so it takes a whole one to give each host something to do.
        each = max(self._config.concurrency, self._config.group_size)
        return max(self._placement.hosts, 1) * each

    def status(self) -> ClusterStatus:
        now, totals = self._placement, self._totals
        return ClusterStatus(
            hosts=now.hosts,
            draining=now.draining,
            pools=now.pools,
            running=now.running,
            waiting=now.waiting,
            **{key: totals[key] for key in ("hosts_lost", "finished", "run_again", "given_up")},
        )

    def add_host(self, host: HostLink) -> None:
        """It runs `concurrency` episodes at once, and queues any more that it is sent."""
        self._hosts[host.name] = host
        self._placement.add_host(host.name)
        self._assign()

    def drain_host(self, name: str) -> None:
        """It gets no more groups, and finishes those that it has. Remove it after that."""
        self._placement.drain_host(name)
        self._assign()

    def remove_host(self, name: str) -> None:
        """Its groups run again at once, and whatever it still returns is dropped."""
        self._hosts.pop(name, None)
        self._totals["hosts_lost"] += self._placement.is_in_use(name)
        for job in self._placement.remove_host(name):
            self._attempts[job].ended.set()
        # After those groups have queued again, as they may be the most urgent.
        asyncio.get_running_loop().call_soon(self._assign)

    def note_ended(self, host: str, ended: Mapping[str, int]) -> None:
        """How many episodes of each of its groups have ended. Their room goes to other groups."""
        for job in self._placement.jobs_on(host):
            request = self._attempts[job].request
            self._placement.resize(job, _size_of(request) - ended.get(request.id, 0))
        self._assign()

    def groups_on(self, host: str) -> int:
        return len(self._placement.jobs_on(host))

    def require_pools(self) -> None:
        """From now on each group needs one."""
        self._placement.needs_pool = True

    def set_pool(self, pool: PoolLink, version: int) -> None:
        """It is up, and samples from that version or a later one. In an evaluation that is 0."""
        if (known := self._pools.get(pool.name)) and (known.link, known.version) == (pool, version):
            return
        self._pools[pool.name] = _Pool(pool, version)
        if self._placement.set_pool(pool.name, version):
            if self._spread_ends:
                self._spread_ends.cancel()
            loop = asyncio.get_running_loop()
            self._spread_ends = loop.call_later(SPREAD_SECONDS, self._end_spread)
        self._assign()

    def remove_pool(self, name: str) -> None:
        """It gets no more groups until it is set again."""
        self._pools.pop(name, None)
        self._placement.remove_pool(name)
        self._assign()

    def fail(self, error: Exception) -> None:
        """Every group raises it: those that wait or run, and any later one."""
        self._failure = error
        for job, attempt in self._attempts.items():
            self._end(job, attempt, error)

    async def run_group(self, request: GroupRequest) -> AnyGroup:
        size, snapshot = _size_of(request), _snapshot_of(request.task)
        job = Job(next(self._numbers), request.due, request.version, size, snapshot)
        losses: Counter[_Loss] = Counter()
        while isinstance(result := await self._try(job, request), tuple):
            kind, name = result
            losses[kind] += 1
            if losses[kind] == MOST_LOSSES[kind]:
                self._totals["given_up"] += 1
                cause = f"{losses[kind]} {kind}s were lost while they ran it; the last was {name}"
                return _failed(request, f"group {request.id} was given up: {cause}", losses.total())
            _log.debug("group %s runs again, as %s %s was lost", request.id, kind, name)
            self._totals["run_again"] += 1
            job.size = size
            if kind == "pool" and losses[kind] > 1:
                await asyncio.sleep(losses[kind] * _POOL_PAUSE_SECONDS)
        self._totals["finished"] += 1
        return result

    async def _try(self, job: Job, request: GroupRequest) -> AnyGroup | tuple[_Loss, str]:
        if self._failure:
            raise self._failure
        attempt = self._attempts[job] = _Attempt(request)
        try:
            self._placement.submit(job)
            self._assign()
            await attempt.ended.wait()
            return self._outcome(attempt)
        except asyncio.CancelledError:
            # So that no call outlives its group.
            if attempt.call and attempt.call.cancel():
                await attempt.ended.wait()
            raise
        finally:
            if attempt.call:
                attempt.call.cancel()
            self._placement.release(job)
            del self._attempts[job]
            asyncio.get_running_loop().call_soon(self._assign)

    def _outcome(self, attempt: _Attempt) -> AnyGroup | tuple[_Loss, str]:
        if attempt.failure:
            raise attempt.failure
        if not attempt.call or not attempt.call.done() or attempt.call.cancelled():
            return "host", attempt.host
        try:
            return attempt.call.result()
        except HostLost:
            self.remove_host(attempt.host)
            return "host", attempt.host
        except PoolLost:
            assert attempt.pool
            name = attempt.pool.link.name
            # One that has been set since may be its replacement.
            if self._pools.get(name) is attempt.pool:
                self._pools.pop(name)
                self._placement.remove_pool(name)
            return "pool", name

    def _assign(self) -> None:
        for job in self._placement.assign():
            self._start(job, self._attempts[job])
        if (lack := self._placement.lack()) == self._lack:
            return
        if self._deadline:
            self._deadline.cancel()
        self._lack, self._deadline = lack, None
        if lack:
            loop = asyncio.get_running_loop()
            self._deadline = loop.call_later(self._patience, self._end_the_wait, lack)

    def _start(self, job: Job, attempt: _Attempt) -> None:
        assert job.host is not None
        attempt.host = job.host
        attempt.pool = None if job.pool is None else self._pools[job.pool]
        pool = attempt.pool.link if attempt.pool else None
        attempt.call = asyncio.create_task(self._hosts[job.host].run_group(attempt.request, pool))
        self._calls.add(attempt.call)

        def end(call: asyncio.Task[AnyGroup]) -> None:
            self._calls.discard(call)
            # Or asyncio would report the failure of a call that nobody waits for.
            if not call.cancelled():
                call.exception()
            attempt.ended.set()

        attempt.call.add_done_callback(end)

    def _end_spread(self) -> None:
        self._placement.end_spread()
        self._assign()

    def _end_the_wait(self, lack: Lack) -> None:
        if lack.version is None:
            what = "no host has been able to take work"
        elif self._pools:
            what = f"no inference pool has had version {lack.version} of the weights"
        else:
            what = "no inference pool has been up"
        message = (
            f"{what} for {self._patience:g} s (cluster.outage_seconds);"
            " check the cluster with `envfarm doctor`, then go on with --resume"
        )
        for job, attempt in self._attempts.items():
            if not attempt.call and job.version >= (lack.version or 0):
                self._end(job, attempt, FarmError(message))
        self._assign()

    def _end(self, job: Job, attempt: _Attempt, failure: Exception) -> None:
        self._placement.release(job)
        attempt.failure = failure
        attempt.ended.set()


def _size_of(request: GroupRequest) -> int:
    return request.size - len(request.recorded)


def _snapshot_of(task: Task) -> int:
    """Equal for tasks that start from the same snapshot. It is only a hint, so it is kept cheap."""
    own = task.name if needs_own_snapshot(task) else None
    return hash((task.image, task.cpus, task.memory_mib, task.disk_mib, own))


def _failed(request: GroupRequest, error: str, tries: int) -> Group:
    task = request.task.name
    episodes = [
        Episode(id=id_, task=task, status=Status.ERROR, error=error, retries=tries - 1)
        for id_ in request.episode_ids
    ]
    return Group(id=request.id, task=task, episodes=episodes)
