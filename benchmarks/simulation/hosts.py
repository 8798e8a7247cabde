"""Simulated hosts. They keep their own time, so they work on while the controller is busy."""

import asyncio
import heapq
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from random import Random
from typing import NamedTuple

from benchmarks.simulation.clock import Clock
from benchmarks.simulation.episodes import answer
from benchmarks.simulation.scenario import Scenario
from envfarm.cluster.links import PoolLink
from envfarm.cluster.runner import ClusterRunner
from envfarm.controller.decisions import last_step_to_sample
from envfarm.controller.group import GroupRequest
from envfarm.runs.packing import AnyGroup

_TICK_SECONDS = 0.05
_FULL = 0.99


class Sample(NamedTuple):
    seconds: float
    vms: int
    places: int
    """Those of the hosts that are up."""
    has_work: bool
    """The staleness bound lets a group start that has yet to."""


@dataclass(eq=False)
class Pool:
    name: str
    version: int = 0


@dataclass(eq=False)
class _Run:
    request: GroupRequest
    pool: Pool
    answer: asyncio.Future[bytes]
    started: int = 0
    ended: int = 0
    version: int | None = None
    """The pool's as the first episode began. It stands for that of every token."""


class World:
    def __init__(self, scenario: Scenario, clock: Clock, runner: ClusterRunner) -> None:
        self.scenario, self.clock, self.runner = scenario, clock, runner
        self.now = 0.0
        self.version = 0
        """The trainer's."""
        self.random = Random(scenario.seed)
        self.hosts: list[Host] = []
        self.vms = self.peak_vms = 0
        self.full_at: float | None = None
        self.could_be_full_at = math.inf
        self.last_start = 0.0
        """Of a group in its first try."""
        self.samples: list[Sample] = []
        self.longest_stall = 0.0
        self.seen: set[str] = set()
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._serials = count()
        self._names = count()
        self._store_free_at = 0.0

    def at(self, moment: float, event: Callable[[], object]) -> None:
        heapq.heappush(self._events, (moment, next(self._serials), event))

    async def turn(self) -> None:
        """Until it is cancelled."""
        for number in range(hosts := self.scenario.hosts):
            self.at(self.scenario.join_seconds * number / hosts, self._add_host)
        self.at(0, self._sample)
        while True:
            with self.clock.elsewhere():
                until = self.clock.now()
                self.longest_stall = max(self.longest_stall, until - self.now - _TICK_SECONDS)
                while self._events[0][0] <= until:
                    self.now, _, event = heapq.heappop(self._events)
                    event()
                self.now = until
            await asyncio.sleep(_TICK_SECONDS)

    def count_vms(self, change: int) -> None:
        self.vms += change
        self.peak_vms = max(self.peak_vms, self.vms)
        if self.full_at is None and self.vms >= _FULL * self.scenario.vms:
            self.full_at = self.now

    def _sample(self) -> None:
        scenario = self.scenario
        steps = last_step_to_sample(self.version, scenario.max_staleness, scenario.steps)
        has_work = len(self.seen) < steps * scenario.groups_per_step
        places = len(self.hosts) * scenario.concurrency
        self.samples.append(Sample(self.now, self.vms, places, has_work))
        self.at(self.now + 1, self._sample)

    def _add_host(self) -> None:
        """The store sends it the image, and it boots that for a snapshot."""
        scenario = self.scenario
        sending = scenario.image_mb / scenario.store_mb_per_second
        self._store_free_at = max(self._store_free_at, self.now) + sending
        number = next(self._names)
        self.at(self._store_free_at + scenario.boot_seconds, Host(self, f"host-{number}").join)
        if number == scenario.hosts - 1:
            filling = scenario.boot_seconds + scenario.concurrency / scenario.restores_per_second
            self.could_be_full_at = self._store_free_at + filling
            self.at(self.could_be_full_at + scenario.death_seconds / 2, self._kill_a_host)

    def _kill_a_host(self) -> None:
        if self.hosts:
            self.random.choice(self.hosts).die()
            self.at(self.now + self.scenario.replacement_seconds, self._add_host)
        self.at(self.now + self.scenario.death_seconds, self._kill_a_host)


class Host:
    """A `HostLink`. As a real host does, it starts the most urgent of its episodes first."""

    def __init__(self, world: World, name: str) -> None:
        self.name = name
        self._world, self._scenario = world, world.scenario
        self._loop = asyncio.get_running_loop()
        self._is_up = False
        self._free = self._scenario.concurrency
        self._vms = 0
        self._restorer_free_at = 0.0
        self._runs: dict[str, _Run] = {}
        self._queue: list[tuple[int, int, _Run]] = []
        self._arrivals = count()

    async def run_group(self, request: GroupRequest, pool: PoolLink | None) -> AnyGroup:
        assert isinstance(pool, Pool)
        clock = self._world.clock
        clock.charge(self._scenario.group_cpu_seconds)
        pickle.dumps(request)
        run = _Run(request, pool, self._loop.create_future())
        self._world.at(clock.now() + self._scenario.latency_seconds, partial(self._take, run))
        group: AnyGroup = pickle.loads(await run.answer)
        return group

    def join(self) -> None:
        self._is_up = True
        self._world.hosts.append(self)
        self._loop.call_soon(self._world.runner.add_host, self)
        self._loop.call_soon(self._renew)
        if self._scenario.report_seconds:
            self._loop.call_soon(self._report)

    def die(self) -> None:
        self._is_up = False
        self._world.hosts.remove(self)
        self._world.count_vms(-self._vms)
        noticed = self._world.now + self._scenario.notice_seconds
        self._loop.call_at(noticed, self._world.runner.remove_host, self.name)

    def _renew(self) -> None:
        if self._is_up:
            self._world.clock.charge(self._scenario.call_cpu_seconds)
            self._loop.call_later(self._scenario.renewal_seconds, self._renew)

    def _report(self) -> None:
        if self._is_up:
            self._world.clock.charge(self._scenario.call_cpu_seconds)
            self._world.runner.note_ended(self.name, {i: r.ended for i, r in self._runs.items()})
            self._loop.call_later(self._scenario.report_seconds, self._report)

    def _take(self, run: _Run) -> None:
        if self._is_up:
            self._runs[run.request.id] = run
            heapq.heappush(self._queue, (run.request.due, next(self._arrivals), run))
            self._fill()

    def _fill(self) -> None:
        world = self._world
        while self._free and self._queue:
            run = self._queue[0][2]
            self._free -= 1
            run.started += 1
            if run.started == run.request.size:
                heapq.heappop(self._queue)
            restoring = 1 / self._scenario.restores_per_second
            self._restorer_free_at = max(self._restorer_free_at, world.now) + restoring
            world.at(self._restorer_free_at, partial(self._begin, run))

    def _begin(self, run: _Run) -> None:
        if not self._is_up:
            return
        world, scenario = self._world, self._scenario
        if run.version is None:
            run.version = run.pool.version
            if run.request.id not in world.seen:
                world.seen.add(run.request.id)
                world.last_start = world.now
        self._vms += 1
        world.count_vms(1)
        drawn = scenario.median_seconds * world.random.lognormvariate(0, scenario.sigma)
        seconds = min(drawn, scenario.limit_seconds) + scenario.grading_seconds
        world.at(world.now + seconds, partial(self._end, run))

    def _end(self, run: _Run) -> None:
        if not self._is_up:
            return
        self._vms -= 1
        self._free += 1
        self._world.count_vms(-1)
        run.ended += 1
        if run.ended == run.request.size:
            del self._runs[run.request.id]
            tokens, packs = self._scenario.tokens, self._scenario.packs
            run.answer.set_result(answer(run.request, run.version or 0, tokens, packs))
        self._fill()
