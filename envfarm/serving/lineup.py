"""The models behind a server. The plain case is one policy, which may follow a weight store."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Protocol

from envfarm.config.serve import ServeConfig
from envfarm.errors import InputError
from envfarm.policy.loading import load_servable
from envfarm.policy.responder import Completer
from envfarm.policy.servable import Follower, Whereabouts
from envfarm.serving.answers import Json

_log = logging.getLogger("envfarm.serving")

_LOCAL_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.1, 2.0


class Lineup(Protocol):
    """Its constructor is quick, and raises `InputError` on bad settings."""

    async def open(self, stack: AsyncExitStack) -> Completer:
        """What it opens, it leaves on `stack`."""

    def names(self) -> list[str]:
        """The models that a request can ask for now. The first is the default."""

    def health(self) -> Json: ...

    def rated(self, answer: str, model: str, reward: float) -> None:
        """Feedback from 0 to 1 on the answer with that id, once at most. `model` wrote it."""

    async def tend(self, url: str) -> None:
        """Runs beside the server, which is now at that URL. If it raises, the server ends."""


class OnePolicy:
    def __init__(self, config: ServeConfig, whereabouts: Callable[[], Whereabouts] | None) -> None:
        self._whereabouts = whereabouts
        self._last = whereabouts and whereabouts()
        self._policy = load_servable(config.policy, config.sampling)
        self._follower: Follower | None = None

    async def open(self, stack: AsyncExitStack) -> Completer:
        if self._last:
            self._follower = self._policy.follower()
            stack.push_async_callback(self._follower.close)
        stack.push_async_callback(self._policy.close)
        await self._policy.open()
        if self._follower and self._last:
            await self._follower.catch_up(self._last)
        return await self._policy.responder()

    def names(self) -> list[str]:
        return [self._policy.model]

    def health(self) -> Json:
        return {"weight_version": self._follower.version if self._follower else 0}

    def rated(self, answer: str, model: str, reward: float) -> None:
        """It has nothing to decide."""

    async def tend(self, url: str) -> None:
        follower, whereabouts, last, fault = self._follower, self._whereabouts, self._last, ""
        while follower and whereabouts and last:
            is_remote = "://" in last.store
            await asyncio.sleep(_REMOTE_POLL_SECONDS if is_remote else _LOCAL_POLL_SECONDS)
            try:
                last, fault = await asyncio.to_thread(whereabouts), ""
            except (InputError, OSError) as error:
                if not fault:
                    _log.warning("%s; version %d goes on serving", error, follower.version)
                fault = str(error)
            await follower.catch_up(last)
