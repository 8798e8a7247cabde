"""Times a caller's own work, leaving out what it spends waiting on the farm."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Stopwatch:
    def __init__(self) -> None:
        self._banked = 0.0
        self._since = time.monotonic()
        self._pauses = 0

    @property
    def seconds(self) -> float:
        return self._banked + (0.0 if self._pauses else time.monotonic() - self._since)

    def excuse(self, seconds: float) -> None:
        """Takes off time in which the caller could not run."""
        if not self._pauses:
            self._banked -= seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._banked = self.seconds
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            self._since = time.monotonic()


current: ContextVar[Stopwatch] = ContextVar("stopwatch")


@contextmanager
def waiting_on_farm() -> Iterator[None]:
    with current.get(Stopwatch()).paused():
        yield
