"""A model in the server's memory, which is closed only once its requests have ended."""

import asyncio
import gc
from dataclasses import replace

from envfarm.config import Sampling
from envfarm.policy.loading import load_servable
from envfarm.policy.responder import (
    ChatRequest,
    Completer,
    Decoding,
    Listener,
    Piece,
    Response,
    TextRequest,
)

_DRAIN_POLL_SECONDS = 0.05


class Loaded:
    def __init__(self, id_: str, spec: str, sampling: Sampling) -> None:
        self.id = id_
        self._policy = load_servable(spec, sampling)
        self._responder: Completer | None = None
        self._requests = 0

    async def open(self) -> None:
        """Its first request is its own: that one is slow, and shows logits that are not finite."""
        try:
            await self._policy.open()
            self._responder = await self._policy.responder()
            await self.answer(TextRequest("Hello", Decoding(max_tokens=2)), None)
        except BaseException:
            await self.close()
            raise

    async def answer(
        self, request: ChatRequest | TextRequest, listener: Listener | None
    ) -> Response:
        def sign(piece: Piece) -> None:
            assert listener
            listener(replace(piece, model=self.id))

        assert self._responder
        self._requests += 1
        try:
            if isinstance(request, ChatRequest):
                response = await self._responder.chat(request, listener and sign)
            else:
                response = await self._responder.complete(request, listener and sign)
        finally:
            self._requests -= 1
        return replace(response, model=self.id)

    async def drain(self) -> None:
        while self._requests:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    async def close(self) -> None:
        self._responder = None
        await self._policy.close()
        gc.collect()  # A model refers to itself, and the next one needs its memory.
