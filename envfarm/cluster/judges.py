"""`[models]` on a cluster: one actor beside the controller, so each has one rate limit.

If it dies, Ray restarts it and sends its calls again, so graders and Apply see only a delay.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any, Self

from envfarm.cluster.calls import ActorLost, call, within
from envfarm.cluster.lease import RELEASE_SECONDS
from envfarm.cluster.session import Session
from envfarm.cluster.surroundings import REPORT_SECONDS, LogLine, LogTap, Surroundings, log_again
from envfarm.config import ModelConfig
from envfarm.controller.site import Usage, added_usage
from envfarm.errors import FarmError, ModelError
from envfarm.plugins import describe_crash
from envfarm.policy.chat import ChatModel, Completion, PromptRefused, PromptTooLong, ReplyCutOff
from envfarm.policy.models import Models

_log = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, str]]

# A prompt may be what kills it.
_RESENDS = 3


class JudgeActor:
    def __init__(self) -> None:
        self._log = LogTap()
        self._models: Models | None = None
        self._has_tried = asyncio.Event()
        self._fault = ""

    async def open(self, configs: Mapping[str, ModelConfig], surroundings: Surroundings) -> None:
        """Ray keeps a constructor's arguments, so keys come this way, after each restart too."""
        try:
            surroundings.enter()
            self._models = self._models or await Models(configs).__aenter__()
        except Exception as error:
            self._fault = describe_crash(error)
            raise
        finally:
            self._has_tried.set()

    async def complete(self, name: str, messages: Messages, options: dict[str, Any]) -> Completion:
        await self._has_tried.wait()
        if not self._models:
            raise FarmError(f"model '{name}' did not load after a restart: {self._fault}")
        try:
            return await self._models.get(name).complete(messages, **options)
        except ModelError as error:
            # Graders tell only these apart, and a provider's own kinds may not unpickle.
            kinds = (PromptTooLong, ReplyCutOff, PromptRefused, ModelError)
            raise next(kind for kind in kinds if isinstance(error, kind))(str(error)) from None

    async def report(self) -> tuple[Usage | None, list[LogLine]]:
        return self._models.usage() if self._models else None, self._log.take()

    async def close(self) -> None:
        if self._models:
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
            # Apply and graders may take a `ModelError` for the prompt's fault, and go on.
            raise FarmError(f"model '{self._name}': its process is lost: {loss}") from None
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
        self._usage_before_restart: Usage = {}
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        if not self._configs:
            return self
        async with AsyncExitStack() as stack:
            self._actor = actor = self._session.spawn(
                JudgeActor, node=self._session.home, max_restarts=-1, max_task_retries=_RESENDS
            )
            stack.push_async_callback(self._session.dismiss, actor)
            await self._open()
            await self._hear()
            stack.push_async_callback(self._close)
            stack.callback(asyncio.create_task(self._listen()).cancel)
            self.for_hosts = SharedModels({n: _SharedModel(actor, n) for n in self._configs})
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def usage(self) -> Usage:
        """A few seconds old at most, and exact once this has been left, but for a restart."""
        return self._usage

    async def _open(self) -> None:
        await call(self._actor.open.remote(self._configs, Surroundings.whole()))

    async def _close(self) -> None:
        with suppress(ActorLost, TimeoutError):
            async with asyncio.timeout(RELEASE_SECONDS):
                await self._hear()
                await call(self._actor.close.remote())

    async def _listen(self) -> None:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            # The actor tells those who ask it why it could not open.
            with suppress(Exception):
                await self._tend()

    async def _tend(self) -> None:
        try:
            is_open = await within(self._session.config.lease_seconds, self._hear())
        except TimeoutError:
            await self._session.restart(self._actor)
            return
        if is_open:
            return
        # It is the same only if the last try at opening failed.
        if self._usage_before_restart is not self._usage:
            _log.warning("the process of [models] was lost; a new one loads them")
            self._usage_before_restart = self._usage
        await self._open()

    async def _hear(self) -> bool:
        """False if Ray has restarted the actor, and it has yet to load the models."""
        usage, lines = await call(self._actor.report.remote())
        log_again(lines)
        if usage is not None:
            self._usage = added_usage(usage, self._usage_before_restart)
        return usage is not None
