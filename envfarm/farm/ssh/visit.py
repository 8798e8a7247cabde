"""One client's stay in a VM. The guest closes all that was opened for it when it ends."""

import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Annotated

from pydantic import BaseModel, Field

from envfarm.errors import FarmError, GuestError
from envfarm.farm.link import Link

Source = Callable[[], Awaitable[bytes]]
"""Empty at the end."""
Sink = Callable[[bytes], Awaitable[None]]
"""Returns once there is room for more."""
Number = Annotated[int, Field(gt=0, lt=1 << 63)]

_serial = itertools.count(1)


class Opened(BaseModel):
    stream: Number


class Visit:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.number = next(_serial)

    @asynccontextmanager
    async def staying(self) -> AsyncIterator[None]:
        """Keeps the VM running. No call for this visit may be sent after the block."""
        async with self.link.pinned():
            try:
                yield
            finally:
                await self.tell("leave", visitor=self.number)

    async def tell(self, operation: str, **arguments: object) -> None:
        """For a call whose outcome changes nothing, to a guest that may never answer."""
        with suppress(FarmError, GuestError):
            await self.link.tell(operation, b"", **arguments)


async def copy(source: Source, sink: Sink) -> None:
    while data := await source():
        await sink(data)
