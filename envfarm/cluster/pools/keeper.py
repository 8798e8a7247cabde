"""Keeps one seat filled, and its pool on the newest weights that it can get."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from envfarm.cluster.calls import ActorLost, call, within
from envfarm.cluster.depot import DepotAddress
from envfarm.cluster.lease import RELEASE_SECONDS
from envfarm.cluster.links import PoolLost
from envfarm.cluster.pools.actor import PoolActor, Report
from envfarm.cluster.pools.board import Board, Wanted
from envfarm.cluster.pools.recipe import Recipes, Seat
from envfarm.cluster.pools.visits import PoolHandle
from envfarm.cluster.runner import ClusterRunner
from envfarm.cluster.session import Session
from envfarm.cluster.surroundings import REPORT_SECONDS, log_again
from envfarm.controller.concurrency import task_group
from envfarm.errors import EnvfarmError, InputError, PolicyDown, PolicyError, WeightsRefused
from envfarm.policy.openai.waiting import backoff

_log = logging.getLogger(__name__)

# Ray cannot say whether an actor waits for resources or is only slow to start.
_PLACING_SECONDS = 30.0
_LONGEST_BACKOFF = 6


@dataclass(eq=False)
class Keeper:
    seat: Seat
    board: Board
    recipes: Recipes
    session: Session
    depot: DepotAddress
    runner: ClusterRunner
    pool: PoolHandle | None = None
    """Once its policy is open."""
    version: int | None = None
    fault: EnvfarmError | None = None
    """What it has not got over yet."""
    refused: Wanted | None = None
    false_starts: int = 0
    restarts: int = 0
    metrics: dict[str, float] = field(default_factory=dict)

    async def run(self) -> None:
        """Raises what no other pool in this seat would do better."""
        while True:
            try:
                await self._fill()
            except EnvfarmError as error:
                if self.restarts == 0 and not isinstance(error, ActorLost | PolicyDown | PoolLost):
                    raise self._named(error) from None
                self.false_starts += self.version is None
                self.version = self.refused = None
                self.restarts += 1
                self._note(error, "it is started again")
            await asyncio.sleep(backoff(min(self.false_starts + 1, _LONGEST_BACKOFF)))

    async def _fill(self) -> None:
        seat, session = self.seat, self.session
        node = session.home if seat.resources is None else None
        actor = session.spawn(PoolActor, self.depot, node=node, resources=seat.resources)
        name = f"{seat.name}#{self.restarts + 1}" if self.restarts else seat.name
        is_placed = False
        try:
            await self._place(actor)
            is_placed = True
            await self._open(pool := PoolHandle(name, actor))
            async with task_group() as beside:
                beside.create_task(self._listen(pool))
                beside.create_task(self._follow(actor))
                if self.board.scorer:
                    beside.create_task(self._relay_canaries(actor))
        finally:
            self.runner.remove_pool(name)
            with suppress(ActorLost, TimeoutError):
                if self.pool:
                    await within(RELEASE_SECONDS, self._hear(self.pool))
            self.pool = None
            # One that was never placed has nothing to close.
            with suppress(TimeoutError):
                await within(None if is_placed else 0.01, session.dismiss(actor))

    async def _place(self, actor: Any) -> None:
        async with task_group() as beside:
            explaining = beside.create_task(self._explain_the_wait())
            await call(actor.arrive.remote())
            explaining.cancel()
        if isinstance(self.fault, _Unplaced):
            self._recover()

    async def _explain_the_wait(self) -> None:
        if not (resources := self.seat.resources):
            return
        wanted = ", ".join(f"{name} = {amount:g}" for name, amount in resources.items())
        fault = f"no node of the cluster has the resources {wanted}"
        if any(node.has(resources) for node in await self.session.nodes()):
            await asyncio.sleep(_PLACING_SECONDS)
            fault = f"no node has the resources {wanted} to spare"
        self._note(_Unplaced(fault), "it waits for one")

    async def _open(self, pool: PoolHandle) -> None:
        board, recipe = self.board, await self.recipes.for_seat(self.seat)
        replays_routes = bool(board.scorer and board.scorer.replays_routes)
        recipe = replace(recipe, spent=board.spent, replays_routes=replays_routes)
        board.agree_on(await call(pool.actor.open.remote(recipe)))
        self.pool = pool
        if not recipe.trains:
            self._serve(0)
        board.notify()

    async def _follow(self, actor: Any) -> NoReturn:
        """It goes straight to the newest version, by deltas or from a full one."""
        board, failures = self.board, 0
        while True:
            await board.until(lambda: board.wanted and board.wanted.version != self.version)
            wanted = board.wanted
            assert wanted
            try:
                self.metrics = await call(actor.load.remote(wanted.store, wanted.version))
            except PolicyError as error:
                if type(error) not in (PolicyError, WeightsRefused):
                    raise
                failures += 1
                await self._wait_after(error, wanted, failures)
            else:
                failures = 0
                self._serve(wanted.version)

    async def _wait_after(self, error: PolicyError, wanted: Wanted, failures: int) -> None:
        board = self.board
        if isinstance(error, WeightsRefused):
            if board.wanted != wanted:
                return  # The store may have pruned that version meanwhile.
            self.refused = wanted
        self._note(error, "it tries again")
        await board.until(lambda: board.wanted != wanted, backoff(min(failures, _LONGEST_BACKOFF)))

    async def _relay_canaries(self, actor: Any) -> NoReturn:
        scores = None
        while True:
            scores = await self.board.score(*await call(actor.canary.remote(scores)))

    async def _listen(self, pool: PoolHandle) -> NoReturn:
        """Its lease says only that its process lives. An answer says that its event loop does."""
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            seconds = self.session.config.lease_seconds
            try:
                report = await within(seconds, self._hear(pool))
            except TimeoutError:
                raise ActorLost(f"it has not answered for {seconds:g} s") from None
            if report.down:
                raise PolicyDown(report.down)
            # The runner takes a pool out if a host cannot reach it, which may have been a blip.
            if self.version is not None:
                self.runner.set_pool(pool, self.version)

    async def _hear(self, pool: PoolHandle) -> Report:
        report: Report = await call(pool.actor.report.remote())
        log_again(report.lines, self._prefix)
        self.board.spent = report.spent
        return report

    def _serve(self, version: int) -> None:
        assert self.pool
        self.version, self.false_starts = version, 0
        self.runner.set_pool(self.pool, version)
        if self.fault:
            _log.info("pool %s serves again, with version %d", self.seat.name, version)
        self._recover()

    def _recover(self) -> None:
        self.fault = None
        self.board.notify()

    def _note(self, fault: EnvfarmError, what_follows: str) -> None:
        if self.fault is None or isinstance(fault, _Unplaced):
            _log.warning("pool %s: %s; %s", self.seat.name, fault, what_follows)
        self.fault = self._named(fault)
        self.board.notify()

    def _named(self, error: EnvfarmError) -> EnvfarmError:
        error.args = (f"{self._prefix}{error}",)
        return error

    @property
    def _prefix(self) -> str:
        return "" if self.seat.resources is None else f"cluster.pools: {self.seat.name}: "


class _Unplaced(InputError):
    """An autoscaler may yet add a node for it."""
