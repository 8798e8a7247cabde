"""The actor on each host: a farm that runs whole groups."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from typing import Any, NamedTuple

from envfarm.cluster.calls import ActorLost
from envfarm.cluster.depot import DepotAddress, Shipment
from envfarm.cluster.lease import Leased
from envfarm.cluster.links import PoolLink
from envfarm.cluster.plugin_code import PluginCode
from envfarm.cluster.pools import HostPolicy
from envfarm.cluster.surroundings import LogLine, LogTap
from envfarm.config import RunConfig
from envfarm.controller.activity import Activity, Totals
from envfarm.controller.group import GroupRequest, GroupRunner
from envfarm.errors import FarmError
from envfarm.farm.farm import Census
from envfarm.farm.hangs import GraderThreads
from envfarm.policy.models import Models
from envfarm.policy.scripted import NoopPolicy
from envfarm.runs.packing import PackedGroup, pack


class Report(NamedTuple):
    seconds: float
    """By the host's clock."""
    census: Census
    activity: Totals
    ended: dict[str, int]
    """The episodes of each running group that have."""
    lines: list[LogLine]
    """What it has logged since the last report."""


class Host(Leased):
    """Call `open`, then `equip`, and then `run_group`. Each of the first two is called once."""

    def __init__(self) -> None:
        self._stack = AsyncExitStack()
        self._activity = Activity()
        self._census: Callable[[], Census] = lambda: Census(0, 0, 0, 0, 0)
        self._calls: set[asyncio.Task[Any]] = set()
        self._ended: Mapping[str, int] = {}
        self._is_released = False
        self._log = LogTap()

    async def open(self, config: RunConfig, depot: DepotAddress, common: Shipment | None) -> str:
        """Returns the backend's description, once the machine `common` has booted."""
        with self._working():
            asyncio.get_running_loop().set_default_executor(GraderThreads())
            self._config, self._depot = config, depot
            self._farm = await self._stack.enter_async_context(await depot.open_farm(config.farm))
            self._census = self._farm.census
            if common:
                await self._farm.snapshot(await depot.receive(common))
            return self._farm.description

    async def equip(self, policy: HostPolicy, models: Models) -> None:
        with self._working():
            self._policy = policy
            self._stack.push_async_callback(policy.close)
            await policy.open()
            # Each group brings its own.
            unused = NoopPolicy("", self._config.sampling)
            self._runner = GroupRunner(self._farm, unused, self._config, models, self._activity)
            self._ended = self._runner.ended

    async def install(self, code: PluginCode) -> None:
        code.install()

    async def run_group(
        self, work: tuple[GroupRequest, Shipment], pool: PoolLink | None
    ) -> PackedGroup:
        """Both hold the task, and in one argument it is pickled once."""
        request, shipment = work
        with self._working():
            await self._depot.receive(shipment)
            async with self._policy.using(pool) as policy:
                group = await self._runner.run_group(request, policy)
            return await asyncio.to_thread(pack, request.task, group)

    async def report(self) -> Report:
        figures = self._census(), self._activity.totals(), dict(self._ended)
        return Report(time.monotonic(), *figures, self._log.take())

    async def release(self) -> None:
        self._is_released = True
        for task in self._calls:
            task.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
        await self._stack.aclose()

    @contextmanager
    def _working(self) -> Iterator[None]:
        if self._is_released:
            raise asyncio.CancelledError
        task = asyncio.current_task()
        assert task
        self._calls.add(task)
        try:
            yield
        except ActorLost as error:
            # The controller would take it for the loss of this actor.
            raise FarmError(f"an actor that it called was lost: {error}") from None
        except OSError as error:
            raise FarmError(str(error)) from None
        finally:
            self._calls.discard(task)
