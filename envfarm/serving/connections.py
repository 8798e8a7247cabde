"""Speaks HTTP for an endpoint on connected sockets."""

import asyncio
import logging
import socket

from aiohttp import web

from envfarm.policy.responder import Responder
from envfarm.serving.endpoint import Endpoint

_FOR_EVER = 1e9
# aiohttp logs a traceback for each request that is not HTTP, so a client could flood the terminal.
UNHEARD = logging.Logger("envfarm.serving.http")
UNHEARD.disabled = True


class Connections(web.Server):
    """A protocol factory. A request is cancelled when its connection ends."""

    def __init__(self, endpoint: Endpoint, idle_seconds: float, at_most: int) -> None:
        super().__init__(
            self._handle,
            handler_cancellation=True,
            keepalive_timeout=idle_seconds,
            tcp_keepalive=False,
            auto_decompress=False,
            access_log=None,
            logger=UNHEARD,
        )
        self._endpoint = endpoint
        self._at_most = at_most
        self._open: dict[object, asyncio.Transport] = {}
        self._requests: set[asyncio.Task[None]] = set()
        self.emptied = asyncio.Event()

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._open[handler] = transport
        if len(self._open) > self._at_most:
            transport.abort()

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        super().connection_lost(handler, exc)
        self._open.pop(handler, None)
        if not self._open:
            self.emptied.set()

    async def drain(self, seconds: float) -> None:
        """Waits for the requests under way."""
        if self._requests:
            await asyncio.wait(self._requests, timeout=seconds)

    async def close(self) -> None:
        """Once this returns, the responder hears no more."""
        for transport in list(self._open.values()):
            transport.abort()
        await asyncio.sleep(0)
        await self.drain(_FOR_EVER)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        task = asyncio.current_task()
        assert task
        self._requests.add(task)
        try:
            return await self._endpoint(request)
        finally:
            self._requests.discard(task)


async def serve_connection(
    responder: Responder, sock: socket.socket, model: str = "policy"
) -> None:
    """Takes over one guest's connected stream socket, until it ends or this is cancelled.

    There is no key and no deadline, as a guest may be slow or parked. Its requests are answered
    one at a time, so bound its connections. Unknown keys are passed over, as the run decides how
    to sample.
    """
    connections = Connections(Endpoint(responder, model, is_lenient=True), _FOR_EVER, at_most=1)
    try:
        await asyncio.get_running_loop().connect_accepted_socket(connections, sock)
        await connections.emptied.wait()
    finally:
        await connections.close()
