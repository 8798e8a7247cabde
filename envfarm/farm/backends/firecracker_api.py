"""One HTTP request to Firecracker's API."""

import asyncio
import json
import socket
from collections.abc import Mapping
from contextlib import suppress

import h11

from envfarm.errors import FarmError

_MOST_REPLY_BYTES = 1 << 16
_SHOWN_CHARS = 500


async def request(
    connection: socket.socket, method: str, path: str, body: Mapping[str, object], seconds: float
) -> None:
    """Raises `FarmError` unless Firecracker did as it was asked."""
    http = h11.Connection(h11.CLIENT)
    try:
        async with asyncio.timeout(seconds):
            message = _encode(http, method, path, body)
            await asyncio.get_running_loop().sock_sendall(connection, message)
            status, reply = await _receive(http, connection)
    except TimeoutError:
        raise FarmError(f"Firecracker did not answer {method} {path} in {seconds:g} s") from None
    except (OSError, h11.RemoteProtocolError) as error:
        raise FarmError(f"Firecracker did not answer {method} {path}: {error}") from None
    if status >= 300:
        raise FarmError(f"Firecracker refused {method} {path}: {_fault(reply)[:_SHOWN_CHARS]}")


def _encode(http: h11.Connection, method: str, path: str, body: Mapping[str, object]) -> bytes:
    data = json.dumps(body).encode() if body else b""
    headers = [("Host", "firecracker"), ("Content-Length", str(len(data)))]
    head = h11.Request(method=method, target=path, headers=headers)
    return http.send(head) + http.send(h11.Data(data)) + http.send(h11.EndOfMessage())


async def _receive(http: h11.Connection, connection: socket.socket) -> tuple[int, bytes]:
    status, body, room = 0, b"", _MOST_REPLY_BYTES
    while not isinstance(event := http.next_event(), h11.EndOfMessage):
        if isinstance(event, h11.Response):
            status = event.status_code
        elif isinstance(event, h11.Data):
            body += event.data
        elif event is h11.NEED_DATA and room:
            data = await asyncio.get_running_loop().sock_recv(connection, room)
            room -= len(data)
            http.receive_data(data)
        elif not isinstance(event, h11.InformationalResponse):
            raise h11.RemoteProtocolError("its reply has no end")
    return status, body


def _fault(reply: bytes) -> str:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        return str(json.loads(reply)["fault_message"])
    return reply.decode(errors="replace")
