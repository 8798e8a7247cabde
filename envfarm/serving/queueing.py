"""A bounded queue in front of a responder."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from envfarm.config.serve import ServeConfig
from envfarm.policy.responder import (
    ChatRequest,
    Completer,
    Listener,
    Refusal,
    Response,
    TextRequest,
)
from envfarm.serving.endpoint import Routes


class Queued:
    """Requests are taken in order of arrival. One that is cancelled frees its place."""

    def __init__(self, inner: Completer, running: int, waiting: int) -> None:
        self._inner = inner
        self._turn = asyncio.Semaphore(running)
        self.places = running + waiting
        self.taken = 0

    @classmethod
    def of(cls, inner: Completer, config: ServeConfig) -> Self:
        return cls(inner, config.sampling.batch_size, config.serve.queue)

    def routes(self) -> Routes:
        return {}

    def shut_down(self) -> None:
        """The server is about to wait for its connections to end."""

    async def chat(self, request: ChatRequest, listener: Listener | None = None) -> Response:
        async with self._place():
            return await self._inner.chat(request, listener)

    async def complete(self, request: TextRequest, listener: Listener | None = None) -> Response:
        async with self._place():
            return await self._inner.complete(request, listener)

    @asynccontextmanager
    async def _place(self) -> AsyncIterator[None]:
        if self.taken >= self.places:
            places = f"{self.places} places (sampling.batch_size + serve.queue)"
            full = f"all {places} are taken; each choice takes one"
            raise Refusal(full, "rate_limit_exceeded", status=429)
        self.taken += 1
        try:
            async with self._turn:
                yield
        finally:
            self.taken -= 1
