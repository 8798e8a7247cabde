"""Joins a policy, a queue, the endpoint and a listening socket, for `envfarm serve`."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import NoReturn

from aiohttp import web
from yarl import URL

from envfarm.config.serve import Serve, ServeConfig
from envfarm.errors import InputError
from envfarm.policy.loading import load_servable
from envfarm.policy.responder import Refusal
from envfarm.policy.servable import Follower, Whereabouts
from envfarm.serving import access
from envfarm.serving.connections import Connections
from envfarm.serving.endpoint import Endpoint
from envfarm.serving.queueing import Queued

_log = logging.getLogger("envfarm.serving")

_LOCAL_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.1, 2.0
# For idle clients, and for those that are to be told that the queue is full.
_SPARE_CONNECTIONS = 512


async def serve(
    config: ServeConfig,
    whereabouts: Callable[[], Whereabouts] | None,
    announce: Callable[[str], None],
) -> None:
    """Until it is cancelled. Then it lets the requests under way end."""
    settings = config.serve
    key = access.key_for(settings.host)
    first = whereabouts and whereabouts()
    policy = load_servable(config.policy, config.sampling)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(access.listen(settings.host, settings.port))
        if follower := policy.follower() if first else None:
            stack.push_async_callback(follower.close)
        stack.push_async_callback(policy.close)
        await policy.open()
        if follower and first:
            await follower.catch_up(first)
        queue = Queued(await policy.responder(), config.sampling.batch_size, settings.queue)

        def health() -> dict[str, int]:
            return {"weight_version": follower.version if follower else 0, "requests": queue.taken}

        async with listening(listener, queue, policy.model, settings, key, health):
            port = listener.getsockname()[1]
            announce(str(URL.build(scheme="http", host=settings.host, port=port, path="/v1")))
            if follower and whereabouts and first:
                await _follow(follower, whereabouts, first)
            await asyncio.Future()


@asynccontextmanager
async def listening(
    listener: socket.socket,
    queue: Queued,
    model: str,
    settings: Serve,
    key: bytes | None,
    health: Callable[[], dict[str, int]],
) -> AsyncIterator[None]:
    def guard(request: web.BaseRequest) -> None:
        if not (key and request.path == "/health"):  # A load balancer has no key.
            access.check(key, request)
        if not server.is_serving():
            raise Refusal("the server is shutting down", "shutting_down", status=503)

    patience = settings.client_seconds
    endpoint = Endpoint(queue, model, patience=patience, guard=guard, health=health)
    connections = Connections(endpoint, patience, queue.places + _SPARE_CONNECTIONS)
    create = partial(asyncio.get_running_loop().create_server, backlog=socket.SOMAXCONN)
    server = await create(connections, sock=listener)
    try:
        yield
    finally:
        server.close()
        try:
            await connections.drain(settings.drain_seconds)
        finally:
            await connections.close()


async def _follow(
    follower: Follower, whereabouts: Callable[[], Whereabouts], last: Whereabouts
) -> NoReturn:
    fault = ""
    while True:
        await asyncio.sleep(_REMOTE_POLL_SECONDS if "://" in last.store else _LOCAL_POLL_SECONDS)
        try:
            last, fault = await asyncio.to_thread(whereabouts), ""
        except (InputError, OSError) as error:
            if not fault:
                _log.warning("%s; version %d goes on serving", error, follower.version)
            fault = str(error)
        await follower.catch_up(last)
