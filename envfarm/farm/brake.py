"""Stops a VM in the middle of a call, while its run yields.

A lower priority would not do: Linux shares the CPUs out by session and cgroup before it looks at
that. The guest's clock runs on, so a call is stopped only briefly, and then it may finish.
"""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from envfarm.yielding import Hold

MOST_SECONDS = 2.0


class Brake:
    def __init__(self, hold: Hold, pid: Callable[[], int | None]) -> None:
        """`pid` gives the VMM, unless it is not to be stopped now."""
        self._hold, self._pid = hold, pid
        self._calls = 0
        self._listening = ExitStack()
        self._banked = self._limit = self._since = 0.0
        self._stopped: tuple[int, asyncio.TimerHandle] | None = None

    @property
    def seconds(self) -> float:
        """How long the VM has been stopped, in all."""
        return self._banked + (time.monotonic() - self._since if self._stopped else 0.0)

    @contextmanager
    def during_a_call(self) -> Iterator[None]:
        """Calls that overlap count as one."""
        if not self._calls:
            self._limit = self.seconds + MOST_SECONDS
            self._listening.enter_context(self._hold.telling(self._follow))
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                self._listening.close()

    def release(self) -> None:
        if self._stopped:
            (pid, timer), self._banked, self._stopped = self._stopped, self.seconds, None
            timer.cancel()
            _send(pid, signal.SIGCONT)

    def _follow(self, is_held: bool) -> None:
        self.release()
        if is_held and (left := self._limit - self.seconds) > 0 and (pid := self._pid()):
            _send(pid, signal.SIGSTOP)
            self._since = time.monotonic()
            self._stopped = pid, asyncio.get_running_loop().call_later(left, self.release)


def _send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)
