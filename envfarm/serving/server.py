"""Joins the models, a queue, the endpoint and a listening socket, for `envfarm serve`."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from aiohttp import web
from yarl import URL

from envfarm.config.serve import Serve, ServeConfig
from envfarm.policy.responder import Refusal
from envfarm.serving import access
from envfarm.serving.answers import Json
from envfarm.serving.connections import Connections
from envfarm.serving.endpoint import Endpoint
from envfarm.serving.feedback import Feedback
from envfarm.serving.feedback_writer import FeedbackWriter
from envfarm.serving.lineup import Lineup
from envfarm.serving.queueing import Queued

# For idle clients, and for those that are to be told that the queue is full.
_SPARE_CONNECTIONS = 512


async def serve(config: ServeConfig, lineup: Lineup, announce: Callable[[str], None]) -> None:
    """Until it is cancelled. Then it lets the requests under way end."""
    settings = config.serve
    key = access.key_for(settings.host)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(access.listen(settings.host, settings.port))
        recording = config.realtime and FeedbackWriter.open(config.realtime)
        writer = await stack.enter_async_context(recording) if recording else None
        queue = Queued.of(await lineup.open(stack), config)
        takes_feedback = config.realtime or config.release
        feedback = Feedback(queue, lineup, config.realtime, writer) if takes_feedback else None

        def health() -> Json:
            answers = {"answers": writer.counts} if writer else {}
            return lineup.health() | {"requests": queue.taken} | answers

        async with listening(listener, queue, lineup.names, settings, key, health, feedback):
            port = listener.getsockname()[1]
            url = str(URL.build(scheme="http", host=settings.host, port=port, path="/v1"))
            announce(url)
            await lineup.tend(url)
            await asyncio.Future()


@asynccontextmanager
async def listening(
    listener: socket.socket,
    queue: Queued,
    model: str | Callable[[], Sequence[str]],
    settings: Serve,
    key: bytes | None,
    health: Callable[[], Json],
    feedback: Feedback | None = None,
) -> AsyncIterator[None]:
    def guard(request: web.BaseRequest) -> None:
        if not (key and request.path == "/health"):  # A load balancer has no key.
            access.check(key, request)
        if not server.is_serving():
            raise Refusal("the server is shutting down", "shutting_down", status=503)

    patience, routes = settings.client_seconds, queue.routes()
    if feedback:
        routes["POST", "/v1/feedback"] = feedback.rate
    endpoint = Endpoint(
        feedback or queue, model, patience=patience, guard=guard, health=health, routes=routes
    )
    connections = Connections(endpoint, patience, queue.places + _SPARE_CONNECTIONS)
    create = partial(asyncio.get_running_loop().create_server, backlog=socket.SOMAXCONN)
    server = await create(connections, sock=listener)
    try:
        yield
    finally:
        server.close()
        queue.shut_down()
        try:
            await connections.drain(settings.drain_seconds)
        finally:
            await connections.close()
