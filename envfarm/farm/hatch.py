"""A loopback port in a guest, whose connections the host serves over the guest's channel.

Nothing listens on the host, so a connection can only be from this VM. An open one does not keep
the VM from being parked, and a fork has neither the port nor its connections.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from pydantic import BaseModel, Field

from envfarm.errors import FarmError, GuestError
from envfarm.farm.errands import Errands
from envfarm.farm.line import parse
from envfarm.farm.link import Link
from envfarm.farm.streams import Stream
from envfarm.guest.protocol import STREAM_CHUNK_BYTES

ADDRESS = "127.0.0.1"
MAX_CONNECTIONS = 32
MAX_UNANSWERED_BYTES = 24 << 20
# SSH counts its visitors from 1.
_VISITOR = 0
_RETRY_SECONDS = 0.1

Server = Callable[[socket.socket], Awaitable[None]]
"""Takes over a connected socket, until it ends or the call is cancelled."""


class _Opened(BaseModel, strict=True):
    stream: int = Field(ge=0, lt=2**63)
    port: int = Field(ge=0, lt=65536)


@asynccontextmanager
async def open_hatch(link: Link, server: Server) -> AsyncIterator["Hatch"]:
    """Leaving does not call the VM, as it may be lost."""
    header, _ = await link.call("tcp_listen", visitor=_VISITOR, address=ADDRESS, port=0)
    hatch = Hatch(link, server, parse(_Opened, header))
    try:
        yield hatch
    finally:
        await hatch.close()


class Hatch:
    def __init__(self, link: Link, server: Server, listener: _Opened) -> None:
        self.port = listener.port
        self.answered = asyncio.Event()
        """Set whenever bytes have been sent to the guest."""
        self._link = link
        self._server = server
        self._errands = Errands(MAX_CONNECTIONS, self._on_failure)
        self._unanswered: dict[socket.socket, int] = {}
        self._errands.start(self._accept(listener.stream))

    async def close(self) -> None:
        await self._errands.close()

    def _on_failure(self, error: BaseException) -> None:
        if not isinstance(error, GuestError | FarmError):
            # A guest that went on with no model would be scored for the farm's fault.
            error = FarmError(f"the VM's endpoint failed: {error!r}")
        self._link.residence.line.end(error)

    async def _accept(self, listener: int) -> None:
        """Past the limit, connections wait in the guest."""
        while await self._errands.room.acquire():
            try:
                header, _ = await self._link.poll("tcp_accept", visitor=_VISITOR, stream=listener)
            except OSError:
                self._errands.room.release()
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._errands.start(self._serve(Stream(self._link, parse(_Opened, header).stream)))

    async def _serve(self, inside: Stream) -> None:
        near, far = socket.socketpair()
        near.setblocking(False)
        with near, far:
            pumps = [asyncio.create_task(f(inside, near)) for f in (self._upload, self._download)]
            serving = asyncio.ensure_future(self._server(far))
            try:
                ended, _ = await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in (*pumps, serving):
                    task.cancel()
                *_, failure = await asyncio.gather(*pumps, serving, return_exceptions=True)
                self._unanswered.pop(near, None)
        if isinstance(failure, Exception):
            raise failure
        with suppress(OSError):
            ended.pop().result()
        with suppress(OSError):
            await self._link.poll("close", stream=inside.number)

    async def _upload(self, inside: Stream, near: socket.socket) -> None:
        while data := await inside.read():
            self._unanswered[near] = self._unanswered.get(near, 0) + len(data)
            if sum(self._unanswered.values()) > MAX_UNANSWERED_BYTES:
                return
            # A server that has stopped reading may still have an answer to pass on.
            with suppress(OSError):
                await asyncio.get_running_loop().sock_sendall(near, data)

    async def _download(self, inside: Stream, near: socket.socket) -> None:
        while data := await asyncio.get_running_loop().sock_recv(near, STREAM_CHUNK_BYTES):
            self._unanswered[near] = 0
            taken = await self._link.tell("send", data, stream=inside.number)
            self.answered.set()
            await asyncio.wait([taken])
