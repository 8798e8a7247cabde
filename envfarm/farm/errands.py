"""The tasks by which the host serves a guest's requests, of which only so many run at once."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class Errands:
    def __init__(self, most: int, on_failure: Callable[[BaseException], None]) -> None:
        self.room = asyncio.Semaphore(most)
        """Acquire it before taking a request. Each task releases it as it ends."""
        self._on_failure = on_failure
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_done)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        self.room.release()
        if error := None if task.cancelled() else task.exception():
            self._on_failure(error)
