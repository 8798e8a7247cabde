"""A bounded queue in front of a responder."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from envfarm.policy.responder import (
    ChatRequest,
    Completer,
    Listener,
    Refusal,
    Response,
    TextRequest,
)


class Queued:
    """Requests are taken in order of arrival. One that is cancelled frees its place."""

    def __init__(self, inner: Completer, running: int, waiting: int) -> None:
        self._inner = inner
        self._turn = asyncio.Semaphore(running)
        self.places = running + waiting
        self.taken = 0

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
