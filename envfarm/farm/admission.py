"""Decides which VMs are in memory. It does no I/O, and no step grows with the number of VMs.

Room is made by dropping spare clones, then by hibernating the VMs that have been parked longest.
A VM that is running is never frozen, since that could change its reward. Waiters cannot deadlock:
one that has run out of patience goes over the budget.
"""

import asyncio
import time
from collections import OrderedDict, deque
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from envfarm import yielding
from envfarm.errors import FarmError

FIRST_FORECAST_MIB = 160
"""A clone that has run pytest holds about this much."""
URGENT_PATIENCE_SECONDS = 5.0
SILENCE_SECONDS = 60.0
STALL_SECONDS = 30.0
_LEAST_PARKED_SECONDS = 0.2
_FORECAST_DECAY = 0.95


class State(Enum):
    STARTING = auto()
    WORKING = auto()
    """In a call, or queued for one."""
    RUNNING = auto()
    """Between calls, but with a process or a connection, or on a backend that cannot park."""
    PARKED = auto()
    SPARE = auto()
    LEAVING = auto()
    HIBERNATED = auto()


# Calls have deadlines, so a working VM will come to rest.
_FREEABLE = tuple(set(State) - {State.RUNNING, State.HIBERNATED})


class Tenant(Protocol):
    def evict(self) -> None:
        """Starts to free its memory. It reports a new state when it has, or has failed to."""


class Forecast:
    """The most memory that clones of one snapshot have lately been seen to use."""

    def __init__(self) -> None:
        self.mib = FIRST_FORECAST_MIB

    def observe(self, mib: int) -> None:
        self.mib = max(self.mib, mib)

    def age(self) -> None:
        self.mib = int(self.mib * _FORECAST_DECAY)


@dataclass(frozen=True)
class _Waiter:
    tenant: Tenant
    mib: int
    is_urgent: bool
    since: float
    admitted: asyncio.Future[None]


class MemoryBudget:
    def __init__(self, mib: int, at_once: int) -> None:
        """`at_once` bounds the VMs that are starting, and those that are leaving."""
        self.mib = mib
        self.charged_mib = 0
        self._at_once = at_once
        self._hold = yielding.hold()
        self._tenants: dict[Tenant, tuple[State, int]] = {}
        self._since: dict[State, OrderedDict[Tenant, float]] = {s: OrderedDict() for s in State}
        self._urgent: deque[_Waiter] = deque()
        self._ordinary: deque[_Waiter] = deque()
        self._last_work = self._last_turnover = self._now()
        self._timer: asyncio.TimerHandle | None = None

    def count(self, *states: State) -> int:
        return sum(len(self._since[state]) for state in states)

    def has_room(self, mib: int) -> bool:
        return not self._first_waiter() and self.charged_mib + mib <= self.mib

    async def admit(self, tenant: Tenant, mib: int, is_urgent: bool) -> None:
        """Waits until the tenant is `STARTING`. An urgent one holds up others, so it goes first."""
        admitted = asyncio.get_running_loop().create_future()
        line = self._urgent if is_urgent else self._ordinary
        line.append(_Waiter(tenant, mib, is_urgent, self._now(), admitted))
        self._rebalance()
        await admitted

    def report(self, tenant: Tenant, state: State, mib: int) -> None:
        self._record(tenant, state, mib)
        self._rebalance()

    def release(self, tenant: Tenant) -> None:
        self._record(tenant, None, 0)
        self._rebalance()

    def refuse_waiter(self, error: FarmError) -> None:
        """Room could not be made, and waiting longer would only hide the cause."""
        if waiter := self._first_waiter():
            waiter.admitted.set_exception(error)

    def _now(self) -> float:
        """A farm that yields is not stuck."""
        return time.monotonic() - self._hold.seconds

    def _record(self, tenant: Tenant, state: State | None, mib: int) -> None:
        old_state, old_mib = self._tenants.pop(tenant, (None, 0))
        self.charged_mib += mib - old_mib
        if old_state and old_state is not state:
            del self._since[old_state][tenant]
        if state:
            self._tenants[tenant] = state, mib
            self._since[state].setdefault(tenant, self._now())
        if State.WORKING in (state, old_state):
            self._last_work = self._now()
        if state in (None, State.STARTING, State.HIBERNATED):
            self._last_turnover = self._now()

    def _first_waiter(self) -> _Waiter | None:
        for line in (self._urgent, self._ordinary):
            while line and line[0].admitted.done():
                line.popleft()
            if line:
                return line[0]
        return None

    def _rebalance(self) -> None:
        waiter = self._admit_those_that_fit()
        while self._shortfall(waiter) > 0 and (victim := self._victim()):
            self._record(victim, State.LEAVING, self._tenants[victim][1])
            victim.evict()
        if self._shortfall(waiter) > 0 and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_LEAST_PARKED_SECONDS, self._retry)

    def _retry(self) -> None:
        self._timer = None
        self._rebalance()

    def _admit_those_that_fit(self) -> _Waiter | None:
        """Returns the waiter that needs room, if one does."""
        while (waiter := self._first_waiter()) and self.count(State.STARTING) < self._at_once:
            fits = not self.charged_mib or self.charged_mib + waiter.mib <= self.mib
            if not (fits or self._is_stuck(waiter)):
                return waiter
            self._record(waiter.tenant, State.STARTING, waiter.mib)
            waiter.admitted.set_result(None)
        return None

    def _shortfall(self, waiter: _Waiter | None) -> int:
        if not waiter and len(self._tenants) - self.count(State.HIBERNATED, State.LEAVING) < 2:
            # A lone VM that is over the budget would only come back as large.
            return 0
        leaving = sum(self._tenants[tenant][1] for tenant in self._since[State.LEAVING])
        return self.charged_mib - leaving + (waiter.mib if waiter else 0) - self.mib

    def _victim(self) -> Tenant | None:
        if self.count(State.LEAVING) >= self._at_once:
            return None
        if self.count(State.SPARE):
            return next(iter(self._since[State.SPARE]))
        for tenant, since in self._since[State.PARKED].items():
            # One that is between two quick calls would come straight back.
            return tenant if self._now() - since >= _LEAST_PARKED_SECONDS else None
        return None

    def _is_stuck(self, waiter: _Waiter) -> bool:
        """Each admission restarts both clocks, so the budget is passed by one VM at a time."""
        now = self._now()
        # The VMs that hold the memory may be busy only until this one has answered.
        if waiter.is_urgent and now - max(waiter.since, self._last_turnover) > STALL_SECONDS:
            return True
        patience = URGENT_PATIENCE_SECONDS if waiter.is_urgent else SILENCE_SECONDS
        silence = now - max(waiter.since, self._last_work, self._last_turnover)
        return silence > patience and not self.count(*_FREEABLE)
