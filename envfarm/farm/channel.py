"""Matches an agent's replies to calls. Anything unexpected from the guest breaks the channel.

Calls outlast the connection that they were sent on, so a guest can be saved while they wait.
"""

import asyncio
import secrets
import socket
from collections.abc import Callable

from envfarm.guest import protocol
from envfarm.guest.protocol import Header, Reply

Pending = asyncio.Future[Reply | None]
"""None if the channel broke first."""


class Channel:
    def __init__(
        self,
        on_reply: Callable[[Header], None] = lambda header: None,
        on_break: Callable[[], None] = lambda: None,
    ) -> None:
        self.broken = ""
        """What the guest did."""
        self.may_drop = False
        """While this is set, losing the connection does not break the channel."""
        self._on_reply = on_reply
        self._on_break = on_break
        self._pending: dict[int, Pending] = {}
        self._transport: asyncio.Transport | None = None

    async def attach(self, connection: socket.socket) -> None:
        self.detach()
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_connection(lambda: _Receiver(self), sock=connection)

    def detach(self) -> None:
        if transport := self._transport:
            self._transport = None
            transport.set_protocol(asyncio.Protocol())
            transport.abort()

    def send(self, header: Header, payload: bytes = b"") -> tuple[int, Pending]:
        frame = protocol.encode(call_id := self._new_id(), header, payload)
        reply: Pending = asyncio.get_running_loop().create_future()
        if self._transport and not self.broken and not self._transport.is_closing():
            self._pending[call_id] = reply
            self._transport.write(frame)
        else:
            self.fail("closed its channel")
            reply.set_result(None)
        return call_id, reply

    def _new_id(self) -> int:
        """If a guest could guess it, it could answer calls unread and let them pile up here."""
        while (call_id := secrets.randbits(32)) in self._pending:
            pass
        return call_id

    def fail(self, symptom: str) -> None:
        if not self.broken:
            self._on_break()
        self.broken = self.broken or symptom
        self.detach()
        while self._pending:
            self._pending.popitem()[1].set_result(None)

    def take_replies(self, received: bytearray) -> None:
        """Removes each whole frame from the front."""
        while len(received) >= (start := protocol.PREFIX.size):
            call_id, header_size, payload_size = protocol.decode_prefix(bytes(received[:start]))
            if call_id not in self._pending:
                raise ValueError("it answers no call")
            if len(received) < (end := start + header_size + payload_size):
                return
            header = protocol.decode_header(bytes(received[start : start + header_size]))
            self._pending.pop(call_id).set_result(
                (header, bytes(received[end - payload_size : end]))
            )
            del received[:end]
            self._on_reply(header)


class _Receiver(asyncio.Protocol):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._received = bytearray()

    def data_received(self, data: bytes) -> None:
        self._received += data
        try:
            self._channel.take_replies(self._received)
        except ValueError as error:
            self._channel.fail(f"sent a malformed frame: {error}")

    def connection_lost(self, error: Exception | None) -> None:
        if not self._channel.may_drop:
            self._channel.fail("closed its channel")
