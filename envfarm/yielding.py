"""Whether a run is giving way to a server's live traffic. Each part of the run holds its own work.

The controller sets `current` for all of a run's tasks. Any other run has a hold that is never on.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

_LEAST_NAP_SECONDS = 0.05


class Hold:
    def __init__(self, is_possible: bool = True) -> None:
        self.is_possible = is_possible
        self._banked = 0.0
        self._since: float | None = None
        self._lifted = asyncio.Event()
        self._listeners: list[Callable[[bool], None]] = []

    @property
    def is_on(self) -> bool:
        return self._since is not None

    @property
    def seconds(self) -> float:
        """How long it has been on, in all."""
        return self._banked + (0.0 if self._since is None else time.monotonic() - self._since)

    def set(self, is_on: bool) -> None:
        if is_on == self.is_on:
            return
        self._banked, self._since = self.seconds, time.monotonic() if is_on else None
        if is_on:
            self._lifted.clear()
        else:
            self._lifted.set()
        for listener in list(self._listeners):
            listener(is_on)

    async def lifted(self) -> None:
        while self.is_on:
            await self._lifted.wait()

    @contextmanager
    def telling(self, listener: Callable[[bool], None]) -> Iterator[None]:
        """It hears of each change, and of a hold that is on already. At the end it hears False."""
        self._listeners.append(listener)
        try:
            if self.is_on:
                listener(True)
            yield
        finally:
            self._listeners.remove(listener)
            if self.is_on:
                listener(False)

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[asyncio.Timeout]:
        """Like `asyncio.timeout`, on a clock that stands still while the hold is on."""
        loop = asyncio.get_running_loop()
        end = loop.time() - self.seconds + seconds
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if (left := end - (loop.time() - self.seconds)) > 0:
                timer = loop.call_later(max(left, _LEAST_NAP_SECONDS), check)
            elif not deadline.expired():
                deadline.reschedule(0)

        async with asyncio.timeout(None) as deadline:
            timer = loop.call_later(seconds, check)
            try:
                yield deadline
            finally:
                timer.cancel()


current: ContextVar[Hold] = ContextVar("the hold on the run that this code works for")


def hold() -> Hold:
    return current.get(None) or Hold(is_possible=False)
