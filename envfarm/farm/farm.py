"""The farm's public face."""

import logging
import os
import platform
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Self

from envfarm import cache, scratch
from envfarm.config import FarmConfig
from envfarm.errors import FarmError
from envfarm.farm import host, limits
from envfarm.farm.admission import FIRST_FORECAST_MIB, MemoryBudget, State
from envfarm.farm.backends.choice import check_backend, open_backend
from envfarm.farm.backends.protocol import Backend
from envfarm.farm.catalog import Catalog
from envfarm.farm.cpu_slots import CpuSlots
from envfarm.farm.fleet import Fleet
from envfarm.farm.snapshot import Snapshot
from envfarm.farm.stopwatch import waiting_on_farm
from envfarm.farm.supply import Supply
from envfarm.farm.vm import VM
from envfarm.inputs import validate
from envfarm.task import Task

_log = logging.getLogger(__name__)

_DEFAULTS = FarmConfig()


class Census(NamedTuple):
    running: int
    parked: int
    hibernated: int
    spare: int
    memory_mib: int
    """What they are charged against the budget."""


class _Parts(NamedTuple):
    backend: Backend
    fleet: Fleet
    catalog: Catalog


class Farm:
    """Builds snapshots and restores clones of them, within a memory budget and CPU slots.

    By default the budget is three quarters of the available memory, with a slot for each CPU.
    """

    def __init__(
        self,
        backend: str = "auto",
        *,
        memory_mib: int | None = None,
        cpu_slots: int | None = None,
        warm: int = _DEFAULTS.warm,
        vm_memory_mib: int = _DEFAULTS.vm_memory_mib,
        vm_disk_mib: int = _DEFAULTS.vm_disk_mib,
    ) -> None:
        sizes = {"memory_mib": memory_mib, "cpu_slots": cpu_slots, "warm": warm}
        sizes |= {"vm_memory_mib": vm_memory_mib, "vm_disk_mib": vm_disk_mib}
        self._config = validate(FarmConfig, {"backend": backend, **sizes}, "farm")
        check_backend(backend)
        self._slots = CpuSlots(cpu_slots or len(os.sched_getaffinity(0)))
        budget_mib = memory_mib or max(FIRST_FORECAST_MIB, limits.available_mib() * 3 // 4)
        self._budget = MemoryBudget(budget_mib, self._slots.count + 1)
        self._parts: _Parts | None = None
        self._supply = Supply()

    def supplied_by(self, supply: Supply) -> Self:
        """Before it opens. Not public."""
        self._supply = supply
        return self

    async def __aenter__(self) -> Self:
        host.check_platform()
        host.require("setpriv")
        limits.raise_soft_limits()
        scratch.sweep()
        runtime = await self._supply.runtime()
        backend = await open_backend(self._config.backend, runtime)
        fleet = Fleet(backend, self._budget, self._slots, self._config.warm)
        self._parts = _Parts(backend, fleet, Catalog(fleet, backend, runtime, self._supply))
        _log.info("backend: %s", self.description)
        return self

    async def __aexit__(self, *_: object) -> None:
        parts, self._parts = self._open, None
        try:
            await parts.catalog.close()
        finally:
            await parts.fleet.close()

    @property
    def description(self) -> str:
        """The backend that was chosen, in words."""
        return self._open.backend.description

    @property
    def host_type(self) -> str:
        """Hosts that agree in this can share snapshots. Not public."""
        return cache.key(self._open.backend.fingerprint, platform.release())[:8]

    def census(self) -> Census:
        """How many VMs are in each state."""
        resting = (State.PARKED, State.HIBERNATED, State.SPARE)
        running = self._budget.count(*(state for state in State if state not in resting))
        parked, hibernated, spare = map(self._budget.count, resting)
        return Census(running, parked, hibernated, spare, self._budget.charged_mib)

    async def snapshot(self, source: str | Task, *, standby: Sequence[str] = ()) -> Snapshot:
        """The snapshot of a booted image, or of a task that is set up and has its services running.

        `standby` is a program to start before the snapshot. It loads what it needs and sends
        itself SIGSTOP; in each clone, `VM.resume` then runs the rest of it.
        """
        catalog, memory, disk = (
            self._open.catalog,
            self._config.vm_memory_mib,
            self._config.vm_disk_mib,
        )
        with waiting_on_farm():
            if isinstance(source, Task):
                sizes = (source.cpus, source.memory_mib or memory, source.disk_mib or disk)
                snapshot = await catalog.of_task(
                    await catalog.of_image(source.image, *sizes), source
                )
            else:
                image = await catalog.of_image(source, 1, memory, disk)
                snapshot = await catalog.with_workspace(image)
            return await catalog.with_standby(snapshot, standby) if standby else snapshot

    async def with_agent(self, snapshot: Snapshot, image: str) -> Snapshot:
        """The same machine, with that image's /opt/agent as well. Not public."""
        with waiting_on_farm():
            return await self._open.catalog.with_agent(snapshot, image)

    def restore(self, snapshot: Snapshot) -> AbstractAsyncContextManager[VM]:
        """A copy-on-write clone with a fresh clock and random state. Waits for room to run it."""
        return self._open.fleet.restore(snapshot)

    @property
    def _open(self) -> _Parts:
        if self._parts is None:
            raise FarmError("the farm is not open; use it in `async with`")
        return self._parts
