"""OpenAI's HTTP API over any responder. It knows nothing of sockets, queues or who may ask."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from envfarm.errors import EnvfarmError
from envfarm.policy.responder import (
    ChatRequest,
    Completer,
    Listener,
    Origin,
    Piece,
    Refusal,
    Responder,
    Response,
    TextRequest,
)
from envfarm.serving import answers
from envfarm.serving.answers import Answer, Json
from envfarm.serving.bodies import ChatBody, TextBody

MAX_BODY_BYTES = 8 << 20

Routes = dict[tuple[str, str], Callable[[bytes], Awaitable[Json] | AsyncGenerator[Json, None]]]
"""More routes, by method and path. Each takes the body, and gives JSON or a stream of events."""

_Respond = Callable[[Any, Listener | None], Coroutine[Any, Any, Response]]
_Choice = Callable[[Listener | None], Coroutine[Any, Any, Response]]
_News = tuple[int, Piece | Response]

_log = logging.getLogger("envfarm.serving")
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_STREAM_HEADERS = _HEADERS | {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Endpoint:
    def __init__(
        self,
        responder: Responder,
        model: str | Callable[[], Sequence[str]],
        *,
        patience: float | None = None,
        guard: Callable[[web.BaseRequest], None] = lambda _: None,
        health: Callable[[], Json] = dict,
        routes: Routes | None = None,
        is_lenient: bool = False,
    ) -> None:
        """A client has `patience` seconds to send its body, and to take each part of the answer.

        `model` may be a function that names the models on offer, the default first.
        `guard` sees each request before its body is read, and may raise `Refusal`.
        """
        self._responder = responder
        self._models = (lambda: [model]) if isinstance(model, str) else model
        self._routes = routes or {}
        self._patience = patience
        self._guard = guard
        self._health = health
        self._is_lenient = is_lenient
        self._started = int(time.time())

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        stream = web.StreamResponse(headers=_STREAM_HEADERS)
        try:
            self._guard(request)
            whole = await self._route(request, stream)
            return await self._send(request, _json(whole)) if whole else stream
        except Exception as error:
            if not request.transport or request.transport.is_closing():
                return stream
            refusal = _refusal(error)
        if stream.prepared:
            await self._send_events(request, stream, [answers.error(refusal)])
            return await self._send(request, stream)
        return await self._send(request, _json(answers.error(refusal), refusal.status))

    async def _route(self, request: web.BaseRequest, stream: web.StreamResponse) -> Json | None:
        """None if the answer was streamed."""
        responder = self._responder
        card = {"object": "model", "created": self._started, "owned_by": "user"}
        cards = {f"/v1/models/{name.rstrip('/')}": {"id": name} | card for name in self._models()}
        match request.method, request.path.rstrip("/"):
            case "GET", "/health":
                return {"status": "ok"} | self._health()
            case "GET", "/v1/models":
                return {"object": "list", "data": [*cards.values()]}
            case "GET", path if path in cards:
                return cards[path]
            case "POST", "/v1/chat/completions":
                chat = ChatBody.parse(await self._read(request), self._is_lenient)
                return await self._answer(request, stream, chat, responder.chat)
            case "POST", "/v1/completions" if isinstance(responder, Completer):
                text = TextBody.parse(await self._read(request))
                return await self._answer(request, stream, text, responder.complete)
            case other if other in self._routes:
                result = self._routes[other](await self._read(request))
                if not isinstance(result, AsyncGenerator):
                    return await result
                async with aclosing(result):
                    async for event in result:
                        await self._send_events(request, stream, [event])
                await self._send(request, stream)
                return None
        route = f"{request.method} {request.raw_path[:200]!a}"
        raise Refusal(f"no route {route}; try POST /v1/chat/completions", "not_found", status=404)

    async def _read(self, request: web.BaseRequest) -> bytes:
        too_large = f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB"
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise Refusal(too_large, "request_too_large", status=413)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            async with asyncio.timeout(self._patience):
                return await request.clone(client_max_size=MAX_BODY_BYTES + 1).read()
        except web.HTTPRequestEntityTooLarge:
            raise Refusal(too_large, "request_too_large", status=413) from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise Refusal("the body's transfer encoding is broken") from None
        except TimeoutError:
            raise Refusal("the body came too slowly", "request_timeout", status=408) from None

    async def _answer(
        self,
        request: web.BaseRequest,
        stream: web.StreamResponse,
        body: ChatBody | TextBody,
        respond: _Respond,
    ) -> Json | None:
        """A stream starts with its first news, so that a refusal can still have its status."""
        asked: Sequence[ChatRequest | TextRequest] = body.requests()
        models = self._models()
        model = body.model if body.model in models else models[0]
        answer, ended = Answer(body, model, len(asked)), dict[int, Response]()
        choices = [
            partial(respond, replace(each, origin=Origin(answer.id, index, body.model, body.asker)))
            for index, each in enumerate(asked)
        ]
        async with aclosing(_news(choices, body.stream)) as batches:
            async for batch in batches:
                ended |= {index: news for index, news in batch if isinstance(news, Response)}
                if body.stream:
                    chunks = [chunk for each in batch for chunk in answer.chunks(*each)]
                    await self._send_events(request, stream, chunks)
        responses = [ended[index] for index in range(len(choices))]
        if not body.stream:
            return answer.whole(responses)
        await self._send_events(request, stream, answer.last_chunks(responses), "data: [DONE]\n\n")
        await self._send(request, stream)
        return None

    async def _send_events(
        self,
        request: web.BaseRequest,
        stream: web.StreamResponse,
        events: list[Json],
        ending: str = "",
    ) -> None:
        # In ASCII, as some clients also break lines at U+2028 and the like.
        lines = (f"data: {json.dumps(event)}\n\n" for event in events)
        await stream.prepare(request)
        await self._patiently(request, stream.write(("".join(lines) + ending).encode()))

    async def _send(
        self, request: web.BaseRequest, response: web.StreamResponse
    ) -> web.StreamResponse:
        await response.prepare(request)
        await self._patiently(request, response.write_eof())
        return response

    async def _patiently(self, request: web.BaseRequest, writing: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(self._patience):
                await writing
        except TimeoutError:
            if request.transport:
                request.transport.abort()
            raise ConnectionResetError("the client does not read") from None


async def _news(choices: Sequence[_Choice], with_pieces: bool) -> AsyncGenerator[list[_News], None]:
    """All that has happened since the last batch. A slow reader never holds a choice up."""
    inbox: list[tuple[int, Piece | asyncio.Task[Response]]] = []
    arrived = asyncio.Event()

    def post(index: int, news: Piece | asyncio.Task[Response]) -> None:
        inbox.append((index, news))
        arrived.set()

    tasks = []
    for index, choice in enumerate(choices):
        tasks.append(asyncio.create_task(choice(partial(post, index) if with_pieces else None)))
        tasks[-1].add_done_callback(partial(post, index))
    try:
        unfinished = len(tasks)
        while unfinished:
            await arrived.wait()
            arrived.clear()
            batch = [(i, news if isinstance(news, Piece) else news.result()) for i, news in inbox]
            inbox.clear()
            unfinished -= sum(isinstance(news, Response) for _, news in batch)
            yield batch
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _refusal(error: Exception) -> Refusal:
    """The cause of a failure is not the client's business: it may name engines and folders."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, EnvfarmError):
        return Refusal("the model is not available", "model_unavailable", status=503)
    _log.error("a request failed", exc_info=error)
    return Refusal("the server failed", "internal_error", status=500)


def _json(content: Json, status: int = 200) -> web.Response:
    headers = _HEADERS | _ERROR_HEADERS.get(status, {})
    return web.json_response(content, status=status, headers=headers)
