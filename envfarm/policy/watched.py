"""Shared state that tasks can wait on."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field


@dataclass
class Watched:
    _changed: asyncio.Event = field(default_factory=asyncio.Event, init=False)

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self) -> None:
        await self._changed.wait()

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        """Or until the time is up."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self.changed()
