"""The memory budget, with tenants that are not VMs."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from envfarm import FarmError
from envfarm.farm import admission
from envfarm.farm.admission import MemoryBudget, State
from support import until


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(admission, "URGENT_PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(admission, "_LEAST_PARKED_SECONDS", 0.001)


class Tenant:
    def __init__(self, budget, evicted=None):
        self.budget = budget
        self.evicted = [] if evicted is None else evicted

    async def enter(self, state, mib=100, is_urgent=False):
        await self.budget.admit(self, mib, is_urgent)
        self.budget.report(self, state, mib)
        return self

    def evict(self):
        self.evicted.append(self)
        loop = asyncio.get_running_loop()
        self.leaving = loop.call_soon(self.budget.report, self, State.HIBERNATED, 0)

    def close(self):
        if self.evicted:
            self.leaving.cancel()
        self.budget.release(self)


async def is_waiting(task):
    await asyncio.sleep(0.05)
    return not task.done()


async def test_room_is_made_from_spares_and_then_from_the_longest_parked():
    budget, evicted = MemoryBudget(400, at_once=2), []
    states = (State.RUNNING, State.PARKED, State.PARKED, State.SPARE)
    _, older, newer, spare = [await Tenant(budget, evicted).enter(state) for state in states]
    for _ in range(3):
        await Tenant(budget).enter(State.WORKING)
    assert evicted == [spare, older, newer] and budget.charged_mib == 400


async def test_waiters_go_in_order_and_an_urgent_one_goes_first():
    budget = MemoryBudget(100, at_once=2)
    holder = await Tenant(budget).enter(State.WORKING)
    first, cancelled, second, urgent = (
        asyncio.create_task(Tenant(budget).enter(State.WORKING, is_urgent=n == 3)) for n in range(4)
    )
    await asyncio.sleep(0)
    cancelled.cancel()
    for waiter in (urgent, first, second):
        assert await is_waiting(waiter)
        budget.release(holder)
        holder = await waiter


async def test_an_urgent_waiter_goes_over_the_budget_and_freezes_no_running_vm():
    budget = MemoryBudget(100, at_once=2)
    running = await Tenant(budget).enter(State.RUNNING)
    await Tenant(budget).enter(State.RUNNING, is_urgent=True)
    assert budget.charged_mib == 200 and not running.evicted


async def test_urgent_waiters_get_past_a_call_that_never_ends_one_at_a_time(monkeypatch):
    budget, now = MemoryBudget(100, at_once=4), 0
    monkeypatch.setattr(admission, "time", SimpleNamespace(monotonic=lambda: now))
    await Tenant(budget).enter(State.WORKING)
    waiters = [
        asyncio.create_task(Tenant(budget).enter(State.WORKING, is_urgent=True)) for _ in range(2)
    ]
    for waiter in waiters:
        assert await is_waiting(waiter)
        now += admission.STALL_SECONDS + 1
        await waiter


async def test_so_does_an_ordinary_one_once_the_farm_has_fallen_silent(monkeypatch):
    budget = MemoryBudget(100, at_once=2)
    await Tenant(budget).enter(State.RUNNING)
    waiter = asyncio.create_task(Tenant(budget).enter(State.RUNNING))
    assert await is_waiting(waiter)
    monkeypatch.setattr(admission, "SILENCE_SECONDS", 0)
    await waiter


async def test_growth_past_the_budget_pushes_parked_vms_out():
    budget = MemoryBudget(200, at_once=2)
    parked, growing = [await Tenant(budget).enter(s) for s in (State.PARKED, State.WORKING)]
    budget.report(growing, State.WORKING, 300)
    await until(lambda: budget.count(State.HIBERNATED))
    assert parked.evicted and not growing.evicted and budget.charged_mib == 300


async def test_a_waiter_hears_why_no_room_can_be_made():
    budget = MemoryBudget(100, at_once=2)
    await Tenant(budget).enter(State.WORKING)
    waiter = asyncio.create_task(Tenant(budget).enter(State.WORKING))
    await asyncio.sleep(0)
    budget.refuse_waiter(FarmError("the disk is full"))
    with pytest.raises(FarmError, match="disk is full"):
        await waiter


@pytest.mark.parametrize("seed", range(5))
async def test_rollouts_that_hold_a_vm_while_they_wait_for_a_grader_all_finish(seed):
    budget, chance = MemoryBudget(300, at_once=3), random.Random(seed)

    async def roll_out():
        resting = chance.choice([State.PARKED, State.RUNNING])
        own = await Tenant(budget).enter(resting, chance.randint(20, 300))
        grader = await Tenant(budget).enter(State.WORKING, chance.randint(20, 400), is_urgent=True)
        await asyncio.sleep(0.001)
        grader.close()
        own.close()

    await asyncio.wait_for(asyncio.gather(*(roll_out() for _ in range(30))), 60)
    assert budget.charged_mib == 0 == budget.count(*State)
