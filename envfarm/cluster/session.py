"""A controller's connection to Ray: its nodes, and the actors that it starts on them."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import Any

import ray
from ray._private.state import state
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from envfarm.cluster.calls import ActorLost as ActorLost
from envfarm.cluster.calls import call as call
from envfarm.cluster.calls import within
from envfarm.cluster.driver import driving
from envfarm.cluster.lease import RELEASE_SECONDS, RENEWALS, Leased, keep_lease
from envfarm.cluster.plugin_code import PluginCode
from envfarm.config.cluster import ClusterConfig
from envfarm.errors import InputError

# Past Ray's default of 1,000, calls wait unseen. What an actor admits is for it to decide.
_CALLS_AT_ONCE = 1_000_000


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    resources: Mapping[str, float]
    is_draining: bool

    @property
    def name(self) -> str:
        return f"{self.address}/{self.id[:6]}"

    def has(self, resources: Mapping[str, float]) -> bool:
        return all(self.resources.get(name, 0) >= amount for name, amount in resources.items())


class Session:
    def __init__(self, config: ClusterConfig) -> None:
        self.config = config
        self.home: str = ray.get_runtime_context().get_node_id()
        """The id of the controller's node."""
        self._leases: dict[Any, asyncio.Task[str]] = {}
        self._code: Any = ()

    def give_every_actor(self, code: Sequence[PluginCode]) -> None:
        """Those that start from now on can load these plugins."""
        self._code = ray.put(code) if code else ()

    async def nodes(self) -> list[Node]:
        """Those that are alive."""
        return await asyncio.to_thread(_nodes)

    async def check_node(self, node: Node) -> None:
        """Raises `InputError` unless it has this version of envfarm, or `ActorLost`."""

        # Ray sends a nested function by value, so it runs where envfarm is missing.
        def version() -> str | None:
            from importlib import import_module, metadata

            try:
                import_module("envfarm")
                return metadata.version("envfarm")
            except ImportError:
                return None

        task = ray.remote(version).options(num_cpus=0, max_retries=0, **_on(node.id))
        theirs, ours = await call(task.remote()), metadata.version("envfarm")
        if theirs != ours:
            has = f"has envfarm {theirs}" if theirs else "has no envfarm"
            fix = f"install envfarm {ours}, with its cluster extra, beside its Ray"
            raise InputError(f"node {node.name} {has}; {fix}")

    def spawn(
        self,
        cls: type,
        *args: object,
        node: str | None = None,
        resources: Mapping[str, float] | None = None,
        **options: Any,
    ) -> Any:
        """An async actor that ends with this session. `options` are Ray's.

        Ray stores `args`, so a secret goes to a method. Without `node`, the actor waits for one
        that has the resources.
        """
        custom = dict(resources or {})
        options = {
            "num_cpus": custom.pop("CPU", 0),
            "num_gpus": custom.pop("GPU", None),
            "memory": custom.pop("memory", None),
            "resources": custom,
            "max_concurrency": _CALLS_AT_ONCE,
            **(_on(node) if node else {}),
            **options,
        }
        actor = _actor_class(cls).options(**options).remote(self._code, *args)
        if issubclass(cls, Leased):
            self._leases[actor] = asyncio.create_task(self._keep(actor))
        return actor

    async def lost(self, actor: Any) -> str:
        """Waits until a `Leased` actor is gone, and says why. Its calls raise `ActorLost`."""
        if lease := self._leases.get(actor):
            await asyncio.wait([lease])
        return lease.result() if lease and not lease.cancelled() else "it has ended"

    async def dismiss(self, actor: Any) -> None:
        """Ends an actor. A `Leased` one first gets some seconds to close what it holds."""
        try:
            if lease := self._leases.pop(actor, None):
                lease.cancel()
                with suppress(ActorLost, TimeoutError):
                    await within(RELEASE_SECONDS, call(actor.end_lease.remote()))
        finally:
            await asyncio.to_thread(ray.kill, actor)

    async def restart(self, actor: Any) -> None:
        """For one that was spawned with `max_restarts`."""
        await asyncio.to_thread(ray.kill, actor, no_restart=False)

    async def _keep(self, actor: Any) -> str:
        reason = await keep_lease(actor, self.config.lease_seconds)
        # This fails the calls that wait on it, so nothing that it returns late is seen.
        await asyncio.to_thread(ray.kill, actor)
        self._leases.pop(actor, None)
        return reason

    async def close(self) -> None:
        await asyncio.gather(*map(self.dismiss, list(self._leases)), return_exceptions=True)


@asynccontextmanager
async def connect(config: ClusterConfig) -> AsyncIterator[Session]:
    """Raises `InputError` if there is no cluster to be had at that address."""
    async with driving(config.address):
        session = Session(config)
        try:
            yield session
        finally:
            await session.close()
            # Ray ties an actor class to the job that first used it.
            _actor_class.cache_clear()


@cache
def _actor_class(cls: type) -> Any:
    def start(self: Any, code: Sequence[PluginCode], *args: object) -> None:
        for each in code:
            each.install()
        cls.__init__(self, *args)  # type: ignore[misc]

    with_code = type(cls.__name__, (cls,), {"__init__": start})
    if issubclass(cls, Leased):
        return ray.remote(concurrency_groups={RENEWALS: 8})(with_code)  # type: ignore[call-overload]
    return ray.remote(with_code)


def _on(node: str) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def _nodes() -> list[Node]:
    draining = state.get_draining_nodes()
    return [
        Node(row["NodeID"], row["NodeManagerAddress"], row["Resources"], row["NodeID"] in draining)
        for row in ray.nodes()  # type: ignore[no-untyped-call]
        if row["Alive"]
    ]
