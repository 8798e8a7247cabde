"""Matches an agent's replies to calls. Anything unexpected from the guest breaks the channel."""

import asyncio
import itertools

from envfarm.guest import protocol
from envfarm.guest.protocol import Header, Reply


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._ids = itertools.count(1)
        self._pending: dict[int, asyncio.Future[Reply]] = {}
        self.broken = asyncio.create_task(self._receive())
        """Ends with a description of what the guest did."""

    def send(self, header: Header, payload: bytes = b"") -> tuple[int, asyncio.Future[Reply]]:
        """The reply never comes if the channel breaks, so wait for `broken` too."""
        call_id = next(self._ids)
        frame = protocol.encode(call_id, header, payload)
        self._pending[call_id] = asyncio.get_running_loop().create_future()
        if not self._writer.is_closing():
            self._writer.write(frame)
        return call_id, self._pending[call_id]

    async def _receive(self) -> str:
        try:
            while True:
                await self._receive_reply()
        except (asyncio.IncompleteReadError, OSError):
            return "closed its channel"
        except ValueError as error:
            return f"sent a malformed frame: {error}"

    async def _receive_reply(self) -> None:
        prefix = await self._reader.readexactly(protocol.PREFIX.size)
        call_id, header_size, payload_size = protocol.decode_prefix(prefix)
        if call_id not in self._pending:
            raise ValueError("it answers no call")
        header = protocol.decode_header(await self._reader.readexactly(header_size))
        payload = await self._reader.readexactly(payload_size)
        self._pending.pop(call_id).set_result((header, payload))
