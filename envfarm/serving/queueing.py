"""A bounded queue in front of a responder. It tells runs that yield to it when it is busy."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Self

from envfarm.config.serve import ServeConfig, engine_ports
from envfarm.policy.responder import (
    ChatRequest,
    Completer,
    Listener,
    Refusal,
    Response,
    TextRequest,
)
from envfarm.policy.watched import Watched
from envfarm.serving.answers import Json
from envfarm.serving.endpoint import Routes

BEAT_SECONDS = 1.0
# A client's next request often follows its last at once, and a run would start work in between.
_LINGER_SECONDS = 0.02


class Queued:
    """Requests are taken in order of arrival. One that is cancelled frees its place."""

    def __init__(
        self,
        inner: Completer,
        running: int,
        waiting: int,
        busy_at: int = 1,
        engine_ports: Sequence[int] = (),
    ) -> None:
        self._inner = inner
        self._turn = asyncio.Semaphore(running)
        self.places = running + waiting
        self.taken = 0
        self._busy_at, self._engine_ports = busy_at, engine_ports
        self._is_shut_down = False
        self._load = Watched()

    @classmethod
    def of(cls, inner: Completer, config: ServeConfig) -> Self:
        serve, ports = config.serve, engine_ports(config.policy)
        return cls(inner, config.sampling.batch_size, serve.queue, serve.busy_requests, ports)

    def routes(self) -> Routes:
        return {("GET", "/v1/load"): self._tell_the_load}

    def shut_down(self) -> None:
        """The server is about to wait for its connections to end."""
        self._is_shut_down = True
        self._load.notify()

    async def chat(self, request: ChatRequest, listener: Listener | None = None) -> Response:
        async with self._place():
            return await self._inner.chat(request, listener)

    async def complete(self, request: TextRequest, listener: Listener | None = None) -> Response:
        async with self._place():
            return await self._inner.complete(request, listener)

    @property
    def _is_busy(self) -> bool:
        return self.taken >= self._busy_at

    async def _tell_the_load(self, _: bytes) -> AsyncGenerator[Json, None]:
        """At each change, and on a beat. It ends with the last request of a server that drains."""
        while self._is_busy or not self._is_shut_down:
            was_busy = self._is_busy
            yield {"busy": was_busy, "engine_ports": self._engine_ports}
            if not was_busy:
                await self._load.until(lambda: self._is_busy or self._is_shut_down, BEAT_SECONDS)
                continue
            await self._load.until(lambda: not self._is_busy, BEAT_SECONDS)
            await self._load.until(lambda: self._is_busy, _LINGER_SECONDS)

    @asynccontextmanager
    async def _place(self) -> AsyncIterator[None]:
        if self.taken >= self.places:
            places = f"{self.places} places (sampling.batch_size + serve.queue)"
            full = f"all {places} are taken; each choice takes one"
            raise Refusal(full, "rate_limit_exceeded", status=429)
        self.taken += 1
        self._load.notify()
        try:
            async with self._turn:
                yield
        finally:
            self.taken -= 1
            self._load.notify()
