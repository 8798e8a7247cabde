"""The little of QEMU's monitor protocol that the farm needs. An idle client runs no task."""

import asyncio
import itertools
import json
import socket
from contextlib import suppress
from typing import Any

from envfarm.errors import FarmError

_ANSWER_SECONDS = 120


class Monitor:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._turn = asyncio.Lock()
        self._ids = itertools.count()

    async def open(self) -> None:
        self._streams = await asyncio.open_unix_connection(sock=self._socket)
        await self.call("qmp_capabilities")

    async def call(self, command: str, **arguments: object) -> Any:
        assert self._streams
        reader, writer = self._streams
        request = {"execute": command, "arguments": arguments, "id": next(self._ids)}
        with suppress(ConnectionError, TimeoutError):
            async with asyncio.timeout(_ANSWER_SECONDS), self._turn:
                if not writer.is_closing():
                    writer.write(json.dumps(request).encode())
                async for line in reader:
                    message = json.loads(line) if line.endswith(b"\n") else {}
                    if message.get("id") == request["id"]:
                        return _result(command, message)
        raise FarmError("the VM was lost: QEMU has exited, or does not answer")

    def close(self) -> None:
        if self._streams:
            self._streams[1].transport.abort()
        else:
            self._socket.close()


def _result(command: str, message: dict[str, Any]) -> Any:
    if "error" in message:
        raise FarmError(f"QEMU refused {command}: {message['error']['desc']}")
    return message["return"]
