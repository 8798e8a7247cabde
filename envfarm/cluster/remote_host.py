"""The controller's end of one host's actor."""

import asyncio
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from envfarm.cluster.depot import Depot
from envfarm.cluster.host import Host, Report
from envfarm.cluster.links import HostLost, PoolLink
from envfarm.cluster.plugin_code import pack, references_of_task
from envfarm.cluster.pools import HostPolicy
from envfarm.cluster.session import ActorLost, Node, Session, call
from envfarm.config import RunConfig
from envfarm.controller.group import GroupRequest
from envfarm.policy.models import Models
from envfarm.runs.packing import PackedGroup
from envfarm.task import Task

_PLUGINS_KEPT = 256


class Outfit:
    """What every host of a run is given. The site fills it in as the run starts."""

    depot: Depot
    models: Models
    common: Task | None
    policy: HostPolicy

    def __init__(self, config: RunConfig, session: Session) -> None:
        self.config, self.session = config, session
        self.pack = lru_cache(_PLUGINS_KEPT)(pack)


class RemoteHost:
    def __init__(self, outfit: Outfit, node: Node, name: str) -> None:
        self.name = name
        self._outfit = outfit
        self._actor = outfit.session.spawn(Host, node=node.id)
        self._once: dict[str, Any] = {}
        self._broken_call: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def open(self) -> str:
        """Returns its backend's description."""
        outfit = self._outfit
        # Sent afresh, as an image that the store has lost is built again under another hash.
        common = await outfit.depot.send_task(outfit.common) if outfit.common else None
        return str(await call(self._actor.open.remote(outfit.config, outfit.depot.address, common)))

    async def run_group(self, request: GroupRequest, pool: PoolLink | None) -> PackedGroup:
        outfit, actor = self._outfit, self._actor
        try:
            await self._call_once("", lambda: actor.equip.remote(outfit.policy, outfit.models))
            for reference in references_of_task(request.task):
                await self._install(reference)
            shipment = await outfit.depot.send_task(request.task)
            group: PackedGroup = await call(actor.run_group.remote((request, shipment), pool))
        except ActorLost as error:
            if not self._broken_call.done():
                self._broken_call.set_result(str(error))
            raise HostLost(str(error)) from None
        return group

    async def report(self) -> Report:
        report: Report = await call(self._actor.report.remote())
        return report

    async def lost(self) -> str:
        """The runner drops a host at one broken call, even if its lease outlasts the break."""
        lease = asyncio.create_task(self._outfit.session.lost(self._actor))
        try:
            await asyncio.wait([lease, self._broken_call], return_when=asyncio.FIRST_COMPLETED)
            return (lease if lease.done() else self._broken_call).result()
        finally:
            lease.cancel()

    async def close(self) -> None:
        await self._outfit.session.dismiss(self._actor)

    async def _install(self, reference: str) -> None:
        def send() -> Any:
            return (code := self._outfit.pack(reference)) and self._actor.install.remote(code)

        await self._call_once(reference, send)

    async def _call_once(self, key: str, begin: Callable[[], Any]) -> None:
        """Many groups wait for the same call, so none of them may cancel it."""
        if key not in self._once:
            self._once[key] = (ref := begin()) and asyncio.ensure_future(call(ref))
        if waiting := self._once[key]:
            await asyncio.shield(waiting)
            self._once[key] = None
