"""Where one VM is between calls: running, parked in memory, or hibernated on disk."""

import asyncio
import os
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass

from envfarm import yielding
from envfarm.errors import FarmError, GuestError
from envfarm.farm import host
from envfarm.farm.admission import Forecast, MemoryBudget, State
from envfarm.farm.backends.protocol import Machine
from envfarm.farm.brake import Brake
from envfarm.farm.channel import Pending
from envfarm.farm.cpu_slots import CpuClaim
from envfarm.farm.line import Line
from envfarm.farm.usage import private_mib
from envfarm.guest.protocol import Header
from envfarm.paths import home

# Long enough for the next step of one tool call, and for the guest to finish with the last.
_LINGER_SECONDS = 0.02
_MEASURE_SECONDS = 0.25
_WATCH_SECONDS = 2.0
_STALE_CLOCK_SECONDS = 1.0
_DISK_RESERVE_MIB = 64


@dataclass(frozen=True)
class Terms:
    budget: MemoryBudget
    cpu: CpuClaim
    forecast: Forecast
    can_freeze: bool
    """Whether the backend can park and hibernate."""


class Residence:
    line: Line

    def __init__(self, terms: Terms, on_closed: Callable[["Residence"], None]) -> None:
        self._on_closed = on_closed
        self.may_park = True
        self.is_spare = False
        self._budget, self._cpu, self._forecast = terms.budget, terms.cpu, terms.forecast
        self._can_freeze = terms.can_freeze
        self._hold = yielding.hold()
        self._brake = Brake(self._hold, self)
        self._calls = self._pins = 0
        self._guest_is_busy = False
        self._parked_at: float | None = None
        self._away: State | None = State.STARTING
        self._measured_mib, self._measured_at = 0, 0.0
        self._rest_timer: asyncio.TimerHandle | None = None
        self._watch_timer: asyncio.TimerHandle | None = None
        self._probe: Pending | None = None
        self._move: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None

    async def start(
        self, make: Callable[[], Awaitable[Machine]], seconds: float, is_urgent: bool
    ) -> None:
        try:
            await self._budget.admit(self, self._forecast.mib, is_urgent)
            self._forecast.age()
            async with self._cpu.working(self._hold):
                hooks = self._on_reply, self._on_tick, self._thaw, self._begin_closing
                self.line = Line(await make(), *hooks, lambda: self._brake.seconds)
                with self._brake.during_a_call():
                    await self.line.open(seconds, is_clone=True)
        except BaseException:
            await self.close()
            raise
        self._away = None
        self._rest_soon()

    @asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """Holds the VM in memory, running, and with its CPU slots."""
        self._calls += 1
        try:
            await self._come_back()
            # What runs in a guest that is not parked could tell that its next call came late.
            async with self._cpu.working(self._hold if self._parked_at else None):
                self._unpark()
                # A background job would be stopped anew for each call.
                with nullcontext() if self._guest_is_busy else self._brake.during_a_call():
                    yield
        finally:
            self._calls -= 1
            self._rest_soon()

    @asynccontextmanager
    async def pinned(self) -> AsyncIterator[None]:
        """Holds the VM in memory and running, with no CPU slot."""
        self._pins += 1
        try:
            if self._brake.is_pausing:
                self._brake.release()
            await self._come_back()
            self._unpark()
            yield
        finally:
            self._pins -= 1
            self._rest_soon()

    @property
    def is_pinned(self) -> bool:
        return self._pins > 0

    def machine_to_stop(self) -> Machine | None:
        may_stop = self._can_freeze and self.may_park and self.line.is_connected
        return self.line.machine if may_stop else None

    def after_a_pause(self) -> None:
        self.line.clock_is_stale = True
        self._rest_soon()

    def evict(self) -> None:
        if self.is_spare:
            self.line.end(FarmError("the spare VM was dropped"))
        else:
            self._away = State.LEAVING
            self._move = asyncio.create_task(self._hibernate())

    async def close(self) -> None:
        """The VM ends even if this is cancelled."""
        if hasattr(self, "line"):
            self.line.end(FarmError("the VM is closed"))
            assert self._closing
            await asyncio.shield(self._closing)
        else:
            self._release()

    def _release(self) -> None:
        self._budget.release(self)
        self._on_closed(self)

    def _begin_closing(self) -> None:
        self._closing = asyncio.create_task(self._end_machine())

    async def _end_machine(self) -> None:
        try:
            self._budget.report(self, State.LEAVING, self._measured_mib * (not self._away))
            if self._move:
                self._move.cancel()
                await asyncio.wait([self._move])
        finally:
            try:
                await self.line.machine.close()
            finally:
                self._release()

    def _on_reply(self, header: Header) -> None:
        self._guest_is_busy = bool(header.get("busy"))
        if self._probe and self._probe.done():
            self._probe = None
            # It is not a call, so a farm that has only these is still silent.
            if self._guest_is_busy:
                return
        if not self._calls:
            self._rest_soon()

    def _on_tick(self, is_idle: bool) -> None:
        if is_idle:
            # A command that sleeps should not keep other VMs from working.
            self._cpu.give_up()
        self._report(measure=True)

    def _rest_soon(self) -> None:
        if self._rest_timer:
            self._rest_timer.cancel()
        self._rest_timer = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._rest)
        self._report(measure=time.monotonic() - self._measured_at > _MEASURE_SECONDS)

    def _rest(self) -> None:
        self._rest_timer = None
        is_in_use = self._calls or self._pins or self._brake.is_pausing
        is_wanted = is_in_use or self._guest_is_busy or not self.may_park
        if self._can_freeze and not (is_wanted or self._away or self._parked_at or self.line.lost):
            self._signal(signal.SIGSTOP)
            self._parked_at = time.monotonic()
        self._report(measure=True)
        self._watch_soon()

    def _watch_soon(self) -> None:
        if not (self._watch_timer or self._calls or self._parked_at or self.line.lost):
            self._watch_timer = asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch)

    def _watch(self) -> None:
        """A VM that runs between calls may grow, or its last process may end."""
        self._watch_timer = None
        if self._calls or self._away or self._parked_at or self.line.lost:
            return
        if self._guest_is_busy and self._can_freeze and self.may_park and not self._probe:
            _, self._probe = self.line.send({"op": "ping"})
        self._report(measure=True)
        self._watch_soon()

    def _thaw(self) -> None:
        """A stopped VMM could not say whose fault it is that its channel broke."""
        self._brake.release()
        if self._parked_at and not self.line.lost:
            self._signal(signal.SIGCONT)

    def _unpark(self) -> None:
        self.line.check()
        if self._parked_at:
            self._signal(signal.SIGCONT)
            self.line.clock_is_stale |= time.monotonic() - self._parked_at > _STALE_CLOCK_SECONDS
            self._parked_at = None
        self._report()

    def _signal(self, number: int) -> None:
        # A VMM that has died has broken its channel, and its process id may be another's by now.
        if self.line.is_connected:
            with suppress(ProcessLookupError):
                os.kill(self.line.machine.pid, number)

    def _report(self, measure: bool = False) -> None:
        if self.line.lost or self._away:
            return
        if measure:
            self._measured_mib = sum(map(private_mib, self.line.machine.pids()))
            self._measured_at = time.monotonic()
            self._forecast.observe(self._measured_mib)
        # A VM that runs may grow, and a parked one cannot.
        room = 0 if self._parked_at else self._forecast.mib
        self._budget.report(self, self._state, max(self._measured_mib, room))

    @property
    def _state(self) -> State:
        if self._pins:
            return State.RUNNING
        if self._calls or (self._rest_timer and not self._parked_at):
            return State.WORKING
        if self.is_spare:
            return State.SPARE
        return State.PARKED if self._parked_at else State.RUNNING

    async def _come_back(self) -> None:
        """A move is a task of its own, so a cancelled caller never leaves it half done."""
        while self._away:
            self.line.check()
            if self._move is None or self._move.done():
                self._move = asyncio.create_task(self._revive())
            await asyncio.wait([move := self._move])
            if not move.cancelled():
                move.result()
        self.line.check()
        self._report()

    async def _hibernate(self) -> None:
        try:
            host.require_disk_space(home(), (self._measured_mib + _DISK_RESERVE_MIB) << 20)
            self._unpark()
            await self._write_out()
        except (FarmError, GuestError, OSError) as error:
            if not self.line.lost:
                self._budget.refuse_waiter(FarmError(f"cannot make room for a VM: {error}"))
                self._away = None
                self._rest_soon()
        else:
            self._away = State.HIBERNATED
            self._budget.report(self, State.HIBERNATED, 0)

    async def _write_out(self) -> None:
        await self.line.hold()
        try:
            await self.line.machine.hibernate()
        except (FarmError, OSError):
            await self.line.reopen()
            raise

    async def _revive(self) -> None:
        await self._budget.admit(self, self._forecast.mib, is_urgent=True)
        try:
            async with self._cpu.working(self._hold):
                await self.line.machine.revive()
                await self.line.reopen()
        except (FarmError, GuestError, OSError) as error:
            self.line.end(FarmError(f"the VM was lost in hibernation: {error}"))
        self._away = None
        self._rest_soon()
