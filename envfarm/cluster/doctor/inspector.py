"""The actor that looks at one node."""

import os
import shutil
import time
from contextlib import AsyncExitStack, suppress

from envfarm.cluster.depot import DepotAddress, Shipment
from envfarm.cluster.doctor.report import Boot, Capacity
from envfarm.cluster.lease import Leased
from envfarm.config import FarmConfig
from envfarm.farm import limits
from envfarm.farm.checkup import Finding, host_findings
from envfarm.paths import home


class Inspector(Leased):
    def __init__(self, depot: DepotAddress) -> None:
        self._depot = depot
        self._stack = AsyncExitStack()

    async def findings(self) -> list[Finding]:
        return host_findings()

    async def capacity(self) -> Capacity:
        disk = None
        with suppress(OSError):  # `findings` says why.
            disk = shutil.disk_usage(home()).free >> 20
        return Capacity(len(os.sched_getaffinity(0)), limits.available_mib(), disk)

    async def clock(self) -> float:
        return time.time()

    async def check_store(self) -> None:
        await self._depot.check()

    async def boot(self, config: FarmConfig, shipment: Shipment) -> Boot:
        farm = await self._stack.enter_async_context(await self._depot.open_farm(config))
        async with farm.restore(await farm.snapshot(await self._depot.receive(shipment))) as vm:
            await vm.exec(["true"])
        return Boot(farm.description, farm.host_type)

    async def release(self) -> None:
        await self._stack.aclose()
