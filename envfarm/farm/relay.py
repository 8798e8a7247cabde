"""Carries one connection between a guest and the outside, with one chunk in flight each way."""

import asyncio
import socket
import struct

from envfarm.errors import GuestError
from envfarm.farm.streams import Stream
from envfarm.guest.protocol import STREAM_CHUNK_BYTES

_CHUNK_BYTES = 1 << 17
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


async def relay(inside: Stream, outside: socket.socket) -> None:
    """Passes on a half-close as one, and a reset as one, so that a cut transfer shows as cut."""
    pumps = [asyncio.create_task(pump(inside, outside)) for pump in (_upload, _download)]
    is_whole = False
    try:
        is_whole = all(await asyncio.gather(*pumps))
    except OSError:
        pass
    finally:
        if not is_whole:
            outside.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        for task in pumps:
            task.cancel()
        await asyncio.gather(*pumps, return_exceptions=True)
    outside.close()
    await inside.link.poll("hang_up", stream=inside.number, reset=not is_whole)


async def _upload(inside: Stream, outside: socket.socket) -> bool:
    """False if the server stopped listening. What it said before that is still to be passed on."""
    while True:
        if len(data := await inside.read()) > STREAM_CHUNK_BYTES:
            raise GuestError("the machine sent a malformed reply")
        try:
            if not data:
                outside.shutdown(socket.SHUT_WR)
                return True
            await asyncio.get_running_loop().sock_sendall(outside, data)
        except OSError:
            return False


async def _download(inside: Stream, outside: socket.socket) -> bool:
    while data := await asyncio.get_running_loop().sock_recv(outside, _CHUNK_BYTES):
        await inside.write(data)
    await inside.write_eof()
    return True
