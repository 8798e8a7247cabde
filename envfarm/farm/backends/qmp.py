"""The little of QEMU's monitor protocol that the farm needs. An idle client runs no task."""

import asyncio
import itertools
import json
from contextlib import suppress
from typing import Any

from envfarm.errors import FarmError


class Monitor:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._turn = asyncio.Lock()
        self._ids = itertools.count()

    async def call(self, command: str, **arguments: object) -> Any:
        async with self._turn:
            request = {"execute": command, "arguments": arguments, "id": next(self._ids)}
            self._writer.write(json.dumps(request).encode())
            with suppress(ConnectionError):
                async for line in self._reader:
                    message = json.loads(line) if line.endswith(b"\n") else {}
                    if message.get("id") == request["id"]:
                        return _result(command, message)
            raise FarmError("QEMU exited")

    def close(self) -> None:
        self._writer.transport.abort()


def _result(command: str, message: dict[str, Any]) -> Any:
    if "error" in message:
        raise FarmError(f"QEMU refused {command}: {message['error']['desc']}")
    return message["return"]
