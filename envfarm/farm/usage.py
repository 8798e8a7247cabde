"""What the host's kernel says a guest's processes have used."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple


class Interval(NamedTuple):
    seconds: float
    """Wall time, less the time that the VM wanted a CPU and the host had none for it."""
    idle: bool


class LoadFreeClock:
    """Measures a VM's time in a way that a busy host does not stretch."""

    def __init__(self, pids: Callable[[], list[int]], stopped: Callable[[], float] = float) -> None:
        """`stopped` counts the seconds in which the VM was not let run."""
        self._pids = pids
        self._stopped, self._stopped_before = stopped, stopped()
        self._threads = self._sample()
        self._at = time.monotonic()

    def lap(self, expected: float) -> Interval:
        """A lap far longer than expected means a stalled host. Of that, only work counts."""
        before, started = self._threads, self._at
        self._threads, self._at = self._sample(), time.monotonic()
        ran = starved = 0.0
        for thread, (run_total, wait_total) in self._threads.items():
            run_before, wait_before = before.get(thread, (0.0, 0.0))
            ran += run_total - run_before
            starved = max(starved, wait_total - wait_before)
        starved += (stopped := self._stopped()) - self._stopped_before
        wall, self._stopped_before = self._at - started, stopped
        # The kernel books a wait when it ends, so one lap can come out negative. The sum is right.
        return Interval(min(wall - starved, max(ran, 2 * expected)), idle=ran + starved < wall / 10)

    def _sample(self) -> dict[str, tuple[float, float]]:
        return {k: v for pid in self._pids() for k, v in _scheduler_times(pid).items()}


def _scheduler_times(pid: int) -> dict[str, tuple[float, float]]:
    """For each thread, the seconds that it ran and the seconds that it waited to."""
    times = {}
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/schedstat", "rb", 0) as file:
                ran, waited, _ = file.read().split()
                times[thread] = int(ran) / 1e9, int(waited) / 1e9
    return times


def private_mib(pid: int) -> int:
    """The memory that ending this process would free, page tables included. 0 if it is gone."""
    with suppress(OSError), open(f"/proc/{pid}/status", "rb", 0) as file:
        sizes = re.findall(rb"\n(?:RssAnon|VmSwap|VmPTE):\s*(\d+)", file.read())
        return -(-sum(map(int, sizes)) // 1024)
    return 0
