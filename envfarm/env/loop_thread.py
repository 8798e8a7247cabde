"""An event loop on a thread of its own, for callers that block or whose own loop is taken."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from envfarm.errors import FarmError
from envfarm.farm.hangs import GraderThreads

T = TypeVar("T")

_GLANCE_SECONDS = 0.1


class LoopThread:
    """The kernel ends a VMM with the thread that started it, so no caller's thread starts one."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(GraderThreads())
        self._jobs: set[Future[Any]] = set()
        self._closing = asyncio.Event()
        self._is_open = True
        self._gate = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="envfarm", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Work begins in the order in which it was started."""
        return self._start(work, [])

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """An interrupt cancels the work, and is raised once that has wound down, or at a second."""
        tasks: list[asyncio.Task[T]] = []
        job = self._start(work, tasks)
        try:
            _wait(job)
        except BaseException:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            _wait(job)
            raise
        return job.result()

    def close(self) -> None:
        """Work that is under way ends first, and is not waited for here."""
        with self._gate:
            if not self._is_open:
                return
            self._is_open = False
            self._loop.call_soon_threadsafe(self._closing.set)
        if all(job.done() for job in self._jobs.copy()):
            self._thread.join()

    def _start(self, work: Coroutine[Any, Any, T], tasks: list[asyncio.Task[T]]) -> Future[T]:
        job: Future[T] = Future()
        job.set_running_or_notify_cancel()

        def begin() -> None:
            tasks.append(task := self._loop.create_task(work))
            task.add_done_callback(end)

        def end(task: asyncio.Task[T]) -> None:
            self._jobs.discard(job)
            try:
                job.set_result(task.result())
            except BaseException as error:
                job.set_exception(error)

        with self._gate:
            if not self._is_open:
                work.close()
                raise FarmError("the farm is not open; use it in `with`")
            self._jobs.add(job)
            self._loop.call_soon_threadsafe(begin)
        return job

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._until_closed())

    async def _until_closed(self) -> None:
        await self._closing.wait()
        while self._jobs:
            await asyncio.sleep(_GLANCE_SECONDS)


def _wait(job: Future[Any]) -> None:
    """Under `asyncio.run`, Ctrl-C raises nothing here: it cancels the task that is calling."""
    caller = None
    with suppress(RuntimeError):
        caller = asyncio.current_task()
    cancels = caller.cancelling() if caller else 0
    while not job.done():
        with suppress(TimeoutError):
            job.exception(_GLANCE_SECONDS)
        if caller and caller.cancelling() > cancels:
            raise asyncio.CancelledError
