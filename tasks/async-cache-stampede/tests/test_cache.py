import asyncio

import pytest

from cache import AsyncCache


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


class Rig:
    """A cache whose loads end only when the test says so."""

    def __init__(self, loop):
        self.loop = loop
        self.loads = []
        self.cache = AsyncCache(self.load)

    async def load(self, key):
        self.loads.append(self.loop.create_future())
        return await self.loads[-1]

    def settle(self):
        self.loop.run_until_complete(settle())

    def get(self, key):
        caller = self.loop.create_task(self.cache.get(key))
        self.settle()
        return caller

    def invalidate(self, key):
        self.loop.call_soon(self.cache.invalidate, key)
        self.settle()

    def cancel(self, caller):
        caller.cancel()
        self.settle()

    def finish(self, index, outcome):
        if isinstance(outcome, Exception):
            self.loads[index].set_exception(outcome)
        else:
            self.loads[index].set_result(outcome)
        self.settle()


@pytest.fixture
def rig():
    with asyncio.Runner() as runner:
        yield Rig(runner.get_loop())


def test_one_load_for_each_key(rig):
    first, second, other = rig.get("a"), rig.get("a"), rig.get("b")
    assert len(rig.loads) == 2
    rig.finish(1, "B")
    assert other.result() == "B"
    rig.finish(0, "A")
    assert (first.result(), second.result()) == ("A", "A")


def test_values_stay_until_invalidated(rig):
    rig.get("a")
    rig.finish(0, None)
    rig.invalidate("unknown")
    assert rig.get("a").result() is None
    rig.invalidate("a")
    caller = rig.get("a")
    rig.finish(1, "new")
    assert caller.result() == "new"


def test_failures_are_shared_but_not_cached(rig):
    callers = [rig.get("a"), rig.get("a")]
    rig.finish(0, OSError("down"))
    assert all(isinstance(caller.exception(), OSError) for caller in callers)
    retry = rig.get("a")
    rig.finish(1, "up")
    assert retry.result() == "up"


@pytest.mark.parametrize("leaver", [0, 1])
def test_cancelling_one_caller_spares_the_other(rig, leaver):
    callers = [rig.get("a"), rig.get("a")]
    rig.cancel(callers[leaver])
    assert callers[leaver].cancelled()
    rig.finish(0, "A")
    assert callers[1 - leaver].result() == "A"
    assert len(rig.loads) == 1


def test_an_abandoned_load_is_cached(rig):
    rig.cancel(rig.get("a"))
    rig.finish(0, "A")
    assert rig.get("a").result() == "A"


def test_an_abandoned_failure_is_not_cached(rig):
    rig.cancel(rig.get("a"))
    rig.finish(0, OSError("down"))
    retry = rig.get("a")
    rig.finish(1, "up")
    assert retry.result() == "up"


def test_a_stale_load_does_not_overwrite_a_newer_one(rig):
    early = rig.get("a")
    rig.invalidate("a")
    late = rig.get("a")
    rig.finish(1, "new")
    rig.finish(0, "old")
    assert (early.result(), late.result(), rig.get("a").result()) == ("old", "new", "new")


@pytest.mark.parametrize("stale", ["old", OSError("down")])
def test_a_stale_load_does_not_evict_a_newer_one(rig, stale):
    rig.get("a")
    rig.invalidate("a")
    rig.get("a")
    rig.finish(0, stale)
    joiner = rig.get("a")
    assert len(rig.loads) == 2
    rig.finish(1, "new")
    assert joiner.result() == "new"
