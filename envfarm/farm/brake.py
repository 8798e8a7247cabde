"""Stops a VM in the middle of a call, while its run yields.

A lower priority would not do: Linux shares the CPUs out by session and cgroup before it looks at
that. A guest whose clock stops with it cannot tell, so it waits for the whole hold. Any other is
stopped only briefly, and then its call may finish.
"""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Protocol

from envfarm.errors import FarmError
from envfarm.farm.backends.protocol import Machine, Pausable
from envfarm.yielding import Hold

MOST_SECONDS = 2.0


class Braked(Protocol):
    def machine_to_stop(self) -> Machine | None: ...

    @property
    def is_pinned(self) -> bool:
        """Whether something outside is connected to it, whose clock would run on."""

    def after_a_pause(self) -> None: ...


class Brake:
    def __init__(self, hold: Hold, vm: Braked) -> None:
        self._hold, self._vm = hold, vm
        self._calls = 0
        self._listening = ExitStack()
        self._banked = self._limit = self._since = 0.0
        self._let_go: Callable[[], None] | None = None
        self._pauses: set[asyncio.Task[None]] = set()

    @property
    def seconds(self) -> float:
        """How long the VM has been stopped, in all."""
        return self._banked + (time.monotonic() - self._since if self._let_go else 0.0)

    @property
    def is_pausing(self) -> bool:
        """Until the guest goes on, which is a little after `release`."""
        return bool(self._pauses)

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
        if let_go := self._let_go:
            self._banked, self._let_go = self.seconds, None
            let_go()

    def _follow(self, is_held: bool) -> None:
        self.release()
        if is_held and (machine := self._vm.machine_to_stop()):
            self._since = time.monotonic()
            if isinstance(machine, Pausable) and not self._vm.is_pinned:
                self._let_go = self._pause(machine)
            elif (left := self._limit - self.seconds) > 0:
                self._let_go = self._stop(machine.pid, left)

    def _pause(self, machine: Pausable) -> Callable[[], None]:
        released = asyncio.Event()

        async def pause() -> None:
            try:
                # The call under way finds out that the VMM is lost, and whose fault it is.
                with suppress(FarmError):
                    async with machine.paused():
                        await released.wait()
            finally:
                self._pauses.remove(task)
            self._vm.after_a_pause()

        self._pauses.add(task := asyncio.create_task(pause()))
        return released.set

    def _stop(self, pid: int, seconds: float) -> Callable[[], None]:
        _send(pid, signal.SIGSTOP)
        timer = asyncio.get_running_loop().call_later(seconds, self.release)

        def go_on() -> None:
            timer.cancel()
            _send(pid, signal.SIGCONT)

        return go_on


def _send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)
