"""`[models]` on a cluster: one actor beside the controller, so each has one rate limit."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any, Self

from envfarm.cluster.calls import ActorLost, call
from envfarm.cluster.lease import RELEASE_SECONDS, Leased
from envfarm.cluster.session import Session
from envfarm.cluster.surroundings import REPORT_SECONDS, LogLine, LogTap, Surroundings, log_again
from envfarm.config import ModelConfig
from envfarm.controller.site import Usage
from envfarm.errors import ModelError
from envfarm.policy.chat import ChatModel, Completion, PromptRefused, PromptTooLong, ReplyCutOff
from envfarm.policy.models import Models

Messages = Sequence[Mapping[str, str]]


class JudgeActor(Leased):
    def __init__(self) -> None:
        self._log = LogTap()
        self._models = Models({})

    async def open(self, configs: Mapping[str, ModelConfig], surroundings: Surroundings) -> None:
        surroundings.enter()
        self._models = await Models(configs).__aenter__()

    async def complete(self, name: str, messages: Messages, options: dict[str, Any]) -> Completion:
        try:
            return await self._models.get(name).complete(messages, **options)
        except ModelError as error:
            # Graders tell only these apart, and a provider's own kinds may not unpickle.
            kinds = (PromptTooLong, ReplyCutOff, PromptRefused, ModelError)
            raise next(kind for kind in kinds if isinstance(error, kind))(str(error)) from None

    async def report(self) -> tuple[Usage, list[LogLine]]:
        return self._models.usage(), self._log.take()

    async def release(self) -> None:
        await self._models.__aexit__()


@dataclass(frozen=True)
class _SharedModel:
    _actor: Any
    _name: str

    async def complete(self, messages: Messages, **options: Any) -> Completion:
        try:
            completion: Completion = await call(
                self._actor.complete.remote(self._name, messages, options)
            )
        except ActorLost as loss:
            raise ModelError(f"model '{self._name}': its process is lost: {loss}") from None
        return completion


class SharedModels(Models):
    """What hosts get. It is picklable, and needs no opening."""

    def __init__(self, shared: Mapping[str, ChatModel]) -> None:
        self._providers, self._shared = {}, shared

    def __contains__(self, name: str) -> bool:
        return name in self._shared

    def get(self, name: str) -> ChatModel:
        return self._shared.get(name) or super().get(name)


class Judges:
    """Entering it loads the models. With none, it starts nothing."""

    def __init__(self, configs: Mapping[str, ModelConfig], session: Session) -> None:
        self.for_hosts = SharedModels({})
        self._configs = dict(configs)
        self._session = session
        self._usage: Usage = {}
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        if not self._configs:
            return self
        async with AsyncExitStack() as stack:
            actor = self._session.spawn(JudgeActor, node=self._session.home)
            stack.push_async_callback(self._session.dismiss, actor)
            await call(actor.open.remote(self._configs, Surroundings.whole()))
            await self._hear_from(actor)
            stack.push_async_callback(self._hear_from, actor)
            stack.callback(asyncio.create_task(self._listen_to(actor)).cancel)
            self.for_hosts = SharedModels({n: _SharedModel(actor, n) for n in self._configs})
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def usage(self) -> Usage:
        """A few seconds old at most, and exact once this has been left."""
        return self._usage

    async def _listen_to(self, actor: Any) -> None:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            await self._hear_from(actor)

    async def _hear_from(self, actor: Any) -> None:
        with suppress(ActorLost, TimeoutError):
            async with asyncio.timeout(RELEASE_SECONDS):
                self._usage, lines = await call(actor.report.remote())
            log_again(lines)
