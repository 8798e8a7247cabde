"""Shares the host's CPUs among VMs. Waiters are served in order."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from envfarm.yielding import Hold


class CpuSlots:
    def __init__(self, count: int) -> None:
        self.count = count
        self._free = asyncio.Semaphore(count)
        # Two VMs that each held some of their slots could wait on each other.
        self._line = asyncio.Lock()

    async def take(self, count: int) -> None:
        async with self._line:
            for taken in range(count):
                try:
                    await self._free.acquire()
                except asyncio.CancelledError:
                    self.give_back(taken)
                    raise

    def give_back(self, count: int) -> None:
        for _ in range(count):
            self._free.release()


class CpuClaim:
    """One VM's hold on a slot for each of its CPUs. Its overlapping calls share them."""

    def __init__(self, slots: CpuSlots, cpus: int) -> None:
        self._slots = slots
        self._count = min(cpus, slots.count)
        self._acquiring = asyncio.Lock()
        self._held = False
        self._calls = 0

    @asynccontextmanager
    async def working(self, hold: Hold | None = None) -> AsyncIterator[None]:
        """It takes no slots while `hold` is on."""
        self._calls += 1
        try:
            async with self._acquiring:
                while not self._held:
                    if hold:
                        await hold.lifted()
                    await self._slots.take(self._count)
                    self._held = True
                    if hold and hold.is_on:
                        self.give_up()
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                self.give_up()

    def give_up(self) -> None:
        if self._held:
            self._held = False
            self._slots.give_back(self._count)
