"""A pipe, terminal or socket inside a guest. Use one while its VM is `pinned`."""

from contextlib import suppress
from dataclasses import dataclass

from envfarm.errors import FarmError, GuestError
from envfarm.farm.link import Link
from envfarm.guest.protocol import STREAM_CHUNK_BYTES


@dataclass(frozen=True)
class Stream:
    """One read and one write may wait at a time."""

    link: Link
    number: int

    async def read(self) -> bytes:
        """Empty at the end."""
        return (await self.link.poll("receive", stream=self.number))[1]

    async def write(self, data: bytes) -> None:
        for offset in range(0, len(data), STREAM_CHUNK_BYTES):
            chunk = data[offset : offset + STREAM_CHUNK_BYTES]
            await self.link.poll("send", chunk, stream=self.number)

    async def write_eof(self) -> None:
        """For a socket. To end a pipe, close it."""
        await self.link.poll("shut_down", stream=self.number)

    async def close(self) -> None:
        """It does not wait for the guest, which may never answer."""
        with suppress(FarmError, GuestError):
            await self.link.tell("close", stream=self.number)
