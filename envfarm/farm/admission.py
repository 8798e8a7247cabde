"""Shares the host's memory and CPUs among VMs. Waiters are served in order."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

VM_FLOOR_MIB = 160
"""What a VM is charged until it outgrows it. A clone that has run pytest holds about this much."""


class MemoryCharge:
    def __init__(self, budget: "MemoryBudget") -> None:
        self._budget = budget
        self.mib = VM_FLOOR_MIB

    def grow_to(self, mib: int) -> None:
        self._budget.charged_mib += max(0, mib - self.mib)
        self.mib = max(mib, self.mib)


class MemoryBudget:
    """Holds new VMs back while the open ones are charged the whole budget."""

    def __init__(self, mib: int) -> None:
        assert mib >= VM_FLOOR_MIB
        self.mib = mib
        self.charged_mib = 0
        self._line = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def admit(self) -> AsyncIterator[MemoryCharge]:
        async with self._line:
            while self.charged_mib + VM_FLOOR_MIB > self.mib:
                self._freed.clear()
                await self._freed.wait()
            self.charged_mib += VM_FLOOR_MIB
        charge = MemoryCharge(self)
        try:
            yield charge
        finally:
            self.charged_mib -= charge.mib
            self._freed.set()


class CpuClaim:
    """One VM's hold on a CPU slot. A VM has one CPU, so its overlapping calls share the slot."""

    def __init__(self, slots: asyncio.Semaphore) -> None:
        self._slots = slots
        self._acquiring = asyncio.Lock()
        self._held = False
        self._calls = 0

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        self._calls += 1
        try:
            async with self._acquiring:
                if not self._held:
                    await self._slots.acquire()
                    self._held = True
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                self.give_up()

    def give_up(self) -> None:
        if self._held:
            self._held = False
            self._slots.release()
