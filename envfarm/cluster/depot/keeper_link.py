"""Starts the keeper as a Ray actor, and gives what stands for it on any node."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, cast

from envfarm.cluster.depot.credentials import Credentials
from envfarm.cluster.depot.keeper import Keeper
from envfarm.cluster.depot.ray_files import NAMESPACE
from envfarm.cluster.depot.store import StoreFault
from envfarm.cluster.session import ActorLost, Session, call


class _Link:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def __reduce__(self) -> tuple[Any, ...]:
        return _Link, (self._actor,)

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        if method.startswith("_"):
            raise AttributeError(method)

        async def ask(*arguments: object) -> Any:
            try:
                return await call(getattr(self._actor, method).remote(*arguments))
            # The caller is well, and must not pass for the actor that was lost.
            except ActorLost as error:
                raise StoreFault(f"the store's keeper is lost: {error}") from None

        return ask


@asynccontextmanager
async def start_keeper(
    session: Session, name: str, settings: tuple[object, ...], credentials: Credentials
) -> AsyncIterator[Keeper]:
    """It starts while the run goes on. Calls wait for it."""
    actor = session.spawn(Keeper, *settings, node=session.home, name=name, namespace=NAMESPACE)
    try:
        actor.open.remote(credentials)
        yield cast(Keeper, _Link(actor))
    finally:
        await session.dismiss(actor)
