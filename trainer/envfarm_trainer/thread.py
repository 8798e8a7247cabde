"""A worker thread that a program can exit without.

The standard executors are joined at exit, so Ctrl-C would wait for a model to finish downloading.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# Closing lets the running layer end. It does not wait for a model that is still loading.
LAYER_SECONDS = 5.0


class WorkerThread:
    """Runs calls one at a time, in the order they were made."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._thread = Thread(target=self._serve, name=name, daemon=True)
        self._closed = False
        self._thread.start()

    async def run(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        if self._closed:
            raise RuntimeError(f"the {self._thread.name} thread is closed")
        future: Future[T] = Future()
        self._jobs.put((future, partial(function, *args, **kwargs)))
        return await asyncio.wrap_future(future)

    async def close(self, grace_seconds: float) -> None:
        """Gives the running call a moment to end, then leaves it behind."""
        self._closed = True
        self._jobs.put(None)
        await asyncio.to_thread(self._thread.join, grace_seconds)

    def _serve(self) -> None:
        while job := self._jobs.get():
            future, call = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except Exception as error:
                    future.set_exception(error)
