"""An event loop on which waiting takes no time, and computing takes the CPU time that it uses."""

import asyncio
import gc
import heapq
import os
import selectors
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

# What asyncio's own pool has on a machine with 28 cores or more.
_THREADS = 32


class Clock:
    def __init__(self, cpu_factor: float) -> None:
        self.ray_seconds = 0.0
        self._factor = cpu_factor
        self._waited = 0.0
        self._charged = 0.0
        self._since: float | None = time.thread_time()

    @property
    def cpu_seconds(self) -> float:
        """The controller's, with the costs that were charged to it."""
        return self._charged + (0 if self._since is None else time.thread_time() - self._since)

    def now(self) -> float:
        return self._waited + self._factor * self.cpu_seconds

    def wait(self, seconds: float) -> None:
        self._waited += seconds

    def charge(self, seconds: float) -> None:
        """For a call through Ray, which is not really made."""
        self._charged += seconds
        self.ray_seconds += seconds

    @contextmanager
    def elsewhere(self) -> Iterator[None]:
        """For work that another machine would do. A collection of garbage in it is charged."""
        self._charged, self._since = self.cpu_seconds, None
        gc.callbacks.append(self._on_collection)
        try:
            yield
        finally:
            gc.callbacks.remove(self._on_collection)
            self._since = time.thread_time()

    def _on_collection(self, phase: str, info: object) -> None:
        self._charged = self.cpu_seconds
        self._since = time.thread_time() if phase == "start" else None


class _Selector(selectors.SelectSelector):
    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock = clock

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise RuntimeError("every task waits, and no timer is left to wake one")
        self._clock.wait(timeout)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, clock: Clock, fsync_seconds: float) -> None:
        super().__init__(_Selector(clock))
        self._clock = clock
        self._fsync_seconds = fsync_seconds
        self._threads_free_at = [0.0] * _THREADS
        self._fsyncs = 0

    def time(self) -> float:
        return self._clock.now()

    def run_forever(self) -> None:
        with mock.patch.object(os, "fsync", self._fsync):
            super().run_forever()

    def _fsync(self, descriptor: int) -> None:
        self._fsyncs += 1

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> Any:  # type: ignore[override]
        """A thread's CPU time holds up the loop, as the GIL may. Its waits for the disk do not."""
        self._fsyncs = 0
        result, future = func(*args), self.create_future()
        start = max(self._threads_free_at[0], self.time())
        end = start + self._fsyncs * self._fsync_seconds
        heapq.heapreplace(self._threads_free_at, end)
        self.call_at(end, lambda: None if future.done() else future.set_result(result))
        return future
