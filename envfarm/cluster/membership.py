"""Keeps a host on every node that should have one, as nodes join, drain and die."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeVar

from envfarm.cluster.calls import within
from envfarm.cluster.readings import Readings
from envfarm.cluster.remote_host import Outfit, RemoteHost
from envfarm.cluster.runner import ClusterRunner
from envfarm.cluster.second_opinion import STRIKES, CheckedHost, Peers
from envfarm.cluster.session import ActorLost, Node
from envfarm.controller.concurrency import concurrently, task_group
from envfarm.errors import EnvfarmError, FarmError, InputError

_log = logging.getLogger(__name__)

T = TypeVar("T")

# In a larger cluster, each host is asked less often than once a second.
_REPORTS_A_SECOND = 100
# Before a node that is still there gets a new host. It grows while none does any work.
_FIRST_PAUSE_SECONDS, _PAUSE_IF_BROKEN_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0, 600.0
_DRAIN_GLANCE_SECONDS = 0.25
# Ray tries for ever to start a worker that cannot start.
_WORKER_SECONDS = 60.0


@dataclass
class _Member:
    node: Node
    is_starting: bool = True
    has_failed: bool = False
    pause: float = _FIRST_PAUSE_SECONDS
    leaving: asyncio.Event = field(default_factory=asyncio.Event)
    is_dead: bool = False


class Membership:
    def __init__(
        self,
        outfit: Outfit,
        runner: ClusterRunner,
        readings: Readings,
        note_backend: Callable[[str], None],
    ) -> None:
        self._outfit, self._session = outfit, outfit.session
        self._runner, self._readings, self._note_backend = runner, readings, note_backend
        self._members: dict[str, _Member] = {}
        self._peers = Peers(lambda: any(m.is_starting for m in self._members.values()))
        self._checked = {self._session.home} if self._session.config.address == "local" else set()
        self._first: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def check_nodes(self) -> None:
        """Raises `InputError` if the cluster, as it is now, is not set up for the run."""
        wanted = self._session.config.hosts
        nodes = [node for node in await self._session.nodes() if node.has(wanted)]
        if not nodes:
            listed = ", ".join(f"{name} = {amount:g}" for name, amount in wanted.items())
            raise InputError(
                f"cluster.hosts: no node has {listed}; `ray start --resources` gives a node those"
            )

        async def check(node: Node) -> None:
            with suppress(ActorLost):
                await self._check(node)

        await concurrently(check(node) for node in nodes if not node.is_draining)

    async def first_host(self) -> None:
        """Waits until one is up. Raises if none of those that there are can start."""
        await self._first

    async def keep(self) -> None:
        """Until it is cancelled."""
        async with task_group() as tending:
            while True:
                nodes = {node.id: node for node in await self._session.nodes()}
                for node in nodes.values():
                    is_wanted = node.has(self._session.config.hosts) and not node.is_draining
                    if is_wanted and node.id not in self._members:
                        self._members[node.id] = member = _Member(node)
                        tending.create_task(self._tend(member))
                for id_, member in list(self._members.items()):
                    if id_ not in nodes:
                        self._members.pop(id_).is_dead = True
                    if member.is_dead or nodes[id_].is_draining:
                        member.leaving.set()
                self._give_up_if_none_starts(FarmError("every node that could be a host has left"))
                self._readings.add_up()
                await asyncio.sleep(self._period)

    @property
    def _period(self) -> float:
        return max(1.0, len(self._members) / _REPORTS_A_SECOND)

    async def _check(self, node: Node) -> None:
        if node.id in self._checked:
            return
        try:
            await within(_WORKER_SECONDS, self._session.check_node(node))
        except TimeoutError:
            cause = f"Ray started no process there in {_WORKER_SECONDS:g} s"
            raise ActorLost(f"{cause}; see raylet.err in that node's Ray logs") from None
        self._checked.add(node.id)

    async def _tend(self, member: _Member) -> None:
        for life in count(1):
            name = member.node.name + (f"#{life}" if life > 1 else "")
            # The warning comes first: closing a lost host takes seconds, in which the run may end.
            async with AsyncExitStack() as closing:
                try:
                    await self._live(member, name, closing)
                    break
                except EnvfarmError as error:
                    fault = error
                finally:
                    member.is_starting = False
                member.has_failed = True
                kind = InputError if isinstance(fault, InputError) else FarmError
                if self._give_up_if_none_starts(kind(f"host {name}: {fault}")):
                    return
                _log.warning("host %s is out: %s", name, fault)
            with suppress(TimeoutError):
                await within(member.pause, member.leaving.wait())
                return
            member.pause = min(member.pause * 4, _LONGEST_PAUSE_SECONDS)
        _log.info("host %s has drained", name)

    def _give_up_if_none_starts(self, error: EnvfarmError) -> bool:
        members = self._members.values()
        if self._first.done() or not all(m.has_failed or m.leaving.is_set() for m in members):
            return False
        self._first.set_exception(error)
        return True

    async def _live(self, member: _Member, name: str, closing: AsyncExitStack) -> None:
        """Returns when the node has drained, and raises for any other end."""
        await self._check(member.node)
        host = RemoteHost(self._outfit, member.node, name)
        closing.push_async_callback(host.close)
        checked = CheckedHost(host, self._peers)
        try:
            await _first_of(
                self._serve(member, host, checked),
                self._follow(host),
                _raise_if_lost(host),
                _raise_if_broken(checked),
            )
        finally:
            if checked.broken.done():
                member.pause = max(member.pause, _PAUSE_IF_BROKEN_SECONDS)
            elif checked.has_worked:
                member.pause = _FIRST_PAUSE_SECONDS
            self._peers.up.pop(name, None)
            self._runner.remove_host(name)
            self._readings.forget(name)

    async def _serve(self, member: _Member, host: RemoteHost, checked: CheckedHost) -> None:
        if backend := await _first_of(host.open(), _wait(member.leaving)):
            self._note_backend(backend)
            self._readings.add(host.name, await host.report())
            self._peers.up[host.name], member.is_starting = checked, False
            self._runner.add_host(checked)
            _log.info("host %s has joined", host.name)
            if not self._first.done():
                self._first.set_result(None)
        await member.leaving.wait()
        self._peers.up.pop(host.name, None)
        if backend and not member.is_dead:
            self._runner.drain_host(host.name)
            _log.info("host %s is draining", host.name)
        while self._runner.groups_on(host.name) and not member.is_dead:
            await asyncio.sleep(_DRAIN_GLANCE_SECONDS)
        if member.is_dead:
            raise ActorLost("its node has died")

    async def _follow(self, host: RemoteHost) -> None:
        """Its lease says only that its process lives. An answer to this says that its farm does."""
        seconds = self._session.config.lease_seconds
        # The first waits for the process to start.
        report = await host.report()
        while True:
            self._readings.add(host.name, report)
            self._runner.note_ended(host.name, report.ended)
            await asyncio.sleep(self._period)
            try:
                report = await within(seconds, host.report())
            except TimeoutError:
                raise ActorLost(f"it has not answered for {seconds:g} s") from None


async def _wait(event: asyncio.Event) -> None:
    await event.wait()


async def _raise_if_lost(host: RemoteHost) -> None:
    raise ActorLost(await host.lost())


async def _raise_if_broken(host: CheckedHost) -> None:
    cause = await asyncio.shield(host.broken)
    raise FarmError(f"it failed {STRIKES} groups in a row that other hosts could run: {cause}")


async def _first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    """What the first to end returns or raises. The others are cancelled."""
    async with task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in coroutines]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
    return done.pop().result()
