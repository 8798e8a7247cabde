"""Gives the code of a grader or a tool plugin a deadline, however it hangs.

It may await for ever, block the event loop, block a thread, or catch its own cancellation.
Nor can a task that it starts end the process.
"""

import asyncio
import ctypes
import signal
import threading
import time
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, NoReturn, ParamSpec, TypeVar

from envfarm import plugins, yielding
from envfarm.farm import stopwatch

_TICK_SECONDS = 0.5
_CLEAN_UP_SECONDS = 2.0
# Ignored by default, so a stray one harms nothing.
_SIGNAL = signal.SIGURG

T = TypeVar("T")
P = ParamSpec("P")


class Hung(BaseException):
    """Not an `Exception`, so that the grader's own handlers let it pass."""


class Stopped(Exception):
    """The message says what the grader did."""


class _Call:
    def __init__(self, limit: float) -> None:
        self.loop = asyncio.get_running_loop()
        self.watch = stopwatch.Stopwatch()
        self.limit = limit
        self.blocked_seconds = 0.0
        self.is_abandoned = False
        self.offence: asyncio.Future[str] = self.loop.create_future()
        self._pause = ExitStack()

    def pause_if(self, is_held: bool) -> None:
        self._pause.close()
        if is_held:
            self._pause.enter_context(self.watch.paused())


_current: ContextVar[_Call] = ContextVar("the grader that this code belongs to")
_calls: set[_Call] = set()


async def within(limit: float, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """The finished task, `Hung` or `Stopped`. Waiting on the farm or a model does not count."""
    call = _Call(limit)

    async def run() -> T:
        _current.set(call)
        stopwatch.current.set(call.watch)
        return await _until_abandoned(work, call)

    _start_watchdog()
    _guard_tasks(call.loop)
    _calls.add(call)
    task = asyncio.create_task(run())
    try:
        with yielding.hold().telling(call.pause_if):
            await _wait(call, limit, task, call.offence)
        if call.offence.done():
            raise Stopped(call.offence.result())
        if not task.done():
            raise Hung
        return task
    finally:
        try:
            await _stop(task, call)
        finally:
            _calls.discard(call)


async def stop_grader(offence: str) -> NoReturn:
    """From any task of a grader, makes `within` raise `Stopped`, whatever the grader catches."""
    if not (call := _current.get()).offence.done():
        call.offence.set_result(offence)
    # A grader that catches this and tries again must not block the loop.
    await asyncio.sleep(0)
    raise asyncio.CancelledError


async def _wait(call: _Call, until: float, *ends: asyncio.Future[Any]) -> None:
    while not any(end.done() for end in ends) and (left := until - call.watch.seconds) > 0:
        await asyncio.wait(ends, timeout=max(left, 0.1), return_when=asyncio.FIRST_COMPLETED)


async def _stop(task: asyncio.Task[T], call: _Call) -> None:
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    task.cancel()
    try:
        await _wait(call, call.watch.seconds + _CLEAN_UP_SECONDS, task)
    finally:
        call.is_abandoned = True
        task.cancel()


@types.coroutine
def _until_abandoned(work: Coroutine[Any, Any, T], call: _Call) -> Generator[Any, Any, T]:
    """Like `await work`, but it can leave behind a coroutine that refuses to end."""
    error: BaseException | None = None
    while True:
        try:
            awaited = work.throw(error) if error else work.send(None)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        try:
            error = yield awaited
        except BaseException as thrown:
            if call.is_abandoned:
                # Leaked for good: collecting it, even at exit, would run its handlers again.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(work))
                raise
            error = thrown


def _guard_tasks(loop: asyncio.AbstractEventLoop) -> None:
    """asyncio lets a task's `SystemExit` end the loop, past every handler of those who await it."""
    factory = loop.get_task_factory()
    if getattr(factory, "func", None) is not _make_task:
        loop.set_task_factory(partial(_make_task, factory or _plain_task))


def _plain_task(loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
    return asyncio.Task(work, loop=loop, **options)


def _make_task(
    make: Callable[..., asyncio.Future[T]],
    loop: asyncio.AbstractEventLoop,
    work: Any,
    **options: Any,
) -> asyncio.Future[T]:
    call = (options.get("context") or copy_context()).get(_current)
    if call is None or not isinstance(work, Coroutine):
        return make(loop, work, **options)
    task = make(loop, _without_exit(work), **options)
    # If it is cancelled before it starts, Python would warn that `work` was never awaited.
    task.add_done_callback(lambda _: work.close())
    return task


async def _without_exit(work: Coroutine[Any, Any, T]) -> T:
    try:
        return await work
    except (SystemExit, KeyboardInterrupt) as error:
        await stop_grader(f"raised {plugins.describe_crash(error)}")


def _start_watchdog() -> None:
    """Python can interrupt only its main thread."""
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and signal.getsignal(_SIGNAL) is not _on_stall:
        signal.signal(_SIGNAL, _on_stall)
        threading.Thread(target=_watch, args=[threading.get_ident()], daemon=True).start()


def _watch(main_thread: int) -> None:
    while True:
        time.sleep(_TICK_SECONDS)
        for loop in {call.loop for call in _calls.copy()}:
            answered = threading.Event()
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(answered.set)
            while loop.is_running() and not answered.wait(_TICK_SECONDS):
                signal.pthread_kill(main_thread, _SIGNAL)
        for call in _calls.copy():
            call.blocked_seconds = 0.0


def _on_stall(*_: object) -> None:
    """A signal handler runs in the context of the code that it interrupts."""
    if (culprit := _current.get(None)) is None:
        return
    for call in _calls - {culprit}:
        call.watch.excuse(_TICK_SECONDS)
    culprit.blocked_seconds += _TICK_SECONDS
    is_late = max(culprit.watch.seconds, culprit.blocked_seconds) > culprit.limit
    if is_late and culprit.blocked_seconds > _TICK_SECONDS:
        raise Hung


class GraderThreads(ThreadPoolExecutor):
    """A loop's default executor. A grader's stuck thread holds up neither the farm nor the exit."""

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if _current.get(None) is None:
            return super().submit(fn, *args, **kwargs)
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future
