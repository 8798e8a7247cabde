"""VMs and episodes under a hold."""

import asyncio
import time
from contextlib import nullcontext

import psutil
import pytest

from agents.puppets import FIX, HELLO, Puppet, agent_task, play, python
from envfarm.episode import Status
from envfarm.errors import GuestError
from envfarm.farm import brake
from envfarm.farm.backends import sparse
from envfarm.harness import model_calls
from envfarm.policy.scripted import NoopPolicy, Playback
from scavenging.live import beside, stands_still
from support import FIXED, add_task, run_group, until, write

pytestmark = pytest.mark.vm


def is_stopped(vm):
    return psutil.Process(vm.link.machine.pid).status() == psutil.STATUS_STOPPED


async def yield_for(hold, seconds):
    hold.set(True)
    await asyncio.sleep(seconds)
    hold.set(False)


async def test_no_vm_starts_and_none_is_woken(hold, farm, snapshot):
    async def use_another():
        async with farm.restore(snapshot):
            pass

    async with farm.restore(snapshot) as vm:
        await until(lambda: is_stopped(vm))
        hold.set(True)
        async with beside(use_another()) as start, beside(vm.write("a", b"")) as call:
            assert await stands_still(call, brake.MOST_SECONDS + 0.5) and not start.done()
            assert is_stopped(vm)
            hold.set(False)
            await asyncio.gather(start, call)


async def state_of(vm):
    return await vm.link.machine._qemu.status()


async def in_a_call(vm):
    await until(lambda: vm.link.residence._brake._calls)


async def test_a_call_waits_for_the_whole_hold_and_its_guest_cannot_tell(
    hold, farm, snapshot, monkeypatch
):
    monkeypatch.setattr(brake, "MOST_SECONDS", 0.01)
    async with farm.restore(snapshot) as vm:
        began = time.monotonic()
        async with beside(vm.exec("date +%s.%N; touch on; sleep 2; date +%s.%N")) as call:
            await vm.exec("until [ -e on ]; do sleep 0.05; done")
            hold.set(True)
            assert await stands_still(call, 3) and await state_of(vm) == "paused"
            hold.set(False)
            first, last = map(float, (await call).stdout.split())
        assert 2 <= last - first < time.monotonic() - began - 2.5
        assert float((await vm.exec("date +%s.%N")).stdout) > last + 2.5, "the time of day is set"


async def test_a_guest_with_a_connection_is_stopped_only_briefly(hold, farm, snapshot, monkeypatch):
    monkeypatch.setattr(brake, "MOST_SECONDS", 0.5)
    async with farm.restore(snapshot) as vm, vm.link.pinned(), asyncio.timeout(60):
        hold.set(True)
        async with beside(vm.exec("echo on")) as call:
            await in_a_call(vm)
            await until(lambda: is_stopped(vm))
            assert (await call).stdout == b"on\n"


async def test_a_new_connection_ends_a_pause(hold, farm, snapshot):
    async with farm.restore(snapshot) as vm, beside(vm.exec("sleep 0.5")) as call:
        await in_a_call(vm)
        hold.set(True)
        async with vm.link.pinned(), asyncio.timeout(60):
            assert (await call).exit_code == 0


@pytest.mark.parametrize("is_pinned", [False, True])
async def test_a_deadline_leaves_out_the_stops(is_pinned, hold, farm, snapshot, monkeypatch):
    monkeypatch.setattr(brake, "MOST_SECONDS", 1000)
    async with (
        farm.restore(snapshot) as vm,
        vm.link.pinned() if is_pinned else nullcontext(),
        beside(vm.exec("yes >/dev/null", timeout=1000)),
    ):
        await in_a_call(vm)
        before, began = vm.link.busy_seconds, time.monotonic()
        # Many short stops, as the clock has its own guard against one long stall.
        for _ in range(15):
            await yield_for(hold, 0.1)
            await asyncio.sleep(0.03)
        assert vm.link.busy_seconds - before < time.monotonic() - began - hold.seconds / 2


async def test_a_snapshot_is_whole_while_pauses_come_and_go(hold, farm, snapshot, monkeypatch):
    async def flicker():
        while True:
            await yield_for(hold, 0.004)
            await asyncio.sleep(0.01)

    async def watch():
        for _ in range(10):
            await asyncio.sleep(0.007)
            states.append(await state_of(vm))

    def copy_slowly(*paths):
        asyncio.run_coroutine_threadsafe(watch(), loop).result()
        copy(*paths)

    states, copy, loop = [], sparse.copy, asyncio.get_running_loop()
    async with beside(flicker()), farm.restore(snapshot) as vm:
        monkeypatch.setattr(sparse, "copy", copy_slowly)
        await vm.write("a", b"kept")
        async with beside(vm.exec("while :; do echo x >b; done", timeout=1000)):
            await in_a_call(vm)
            saved = await vm.snapshot()
        assert states == ["paused"] * 10
        async with farm.restore(saved) as clone:
            assert (await clone.exec("cat a")).stdout == b"kept"


async def test_a_guest_that_shuts_down_between_pauses_is_blamed(hold, farm, snapshot):
    async with farm.restore(snapshot) as vm:
        call = asyncio.create_task(vm.exec("echo o >/proc/sysrq-trigger; sleep 99"))
        while await state_of(vm) != "shutdown":
            await yield_for(hold, 0.05)
            await asyncio.sleep(0.05)
        await yield_for(hold, 0.05)
        with pytest.raises(GuestError, match="shut down"):
            await call


async def test_a_vm_whose_call_is_cancelled_in_a_pause_is_parked_and_wakes(hold, farm, snapshot):
    async with farm.restore(snapshot) as vm:
        async with beside(vm.exec("sleep 99")):
            await in_a_call(vm)
            await yield_for(hold, 0.3)
            hold.set(True)
            await asyncio.sleep(0.1)
        await until(lambda: is_stopped(vm))
        hold.set(False)
        assert (await vm.exec("echo on")).stdout == b"on\n"


@pytest.mark.parametrize("has_a_job", [False, True])
async def test_a_guest_that_could_tell_is_not_kept_waiting(
    has_a_job, hold, farm, snapshot, monkeypatch
):
    monkeypatch.setattr(brake, "MOST_SECONDS", 1000)
    async with farm.restore(snapshot) as vm, asyncio.timeout(60):
        if has_a_job:
            await vm.exec("sleep 1000 >/dev/null 2>&1 &")
        else:
            vm.link.residence.may_park = False
            await vm.exec("true")
        hold.set(True)
        assert (await vm.exec("echo on")).stdout == b"on\n"


async def test_a_reply_may_be_held_past_its_limit(hold, sandboxes):
    class Held(Playback):
        async def reply(self, results):
            await yield_for(hold, 0 if results else 1.2)
            return await super().reply(results)

    policy = NoopPolicy("", None)
    policy.converse = lambda _: Held([[write("calc.py", FIXED)]])
    limits = {"reply_seconds": 1.0, "seconds": 1.0}
    [episode] = (await run_group(sandboxes, add_task(), policy, limits=limits)).episodes
    assert (episode.status, episode.reward, episode.retries) == (Status.FINISHED, 1, 0)


async def test_an_agent_programs_reply_may_be_too(hold, sandboxes):
    async def held():
        await yield_for(hold, 1.2)
        return FIX

    episode = await play(sandboxes, agent_task(), Puppet(held), limits={"reply_seconds": 1.0})
    assert (episode.status, episode.reward) == (Status.FINISHED, 1)


@pytest.mark.parametrize("tries_again", [False, True])
async def test_an_agent_that_gives_up_in_a_hold_is_not_scored(
    tries_again, hold, sandboxes, monkeypatch
):
    monkeypatch.setattr(model_calls, "LONG_HOLD_SECONDS", 0.01)
    seen, make = [], model_calls.ModelCalls.__init__
    monkeypatch.setattr(
        model_calls.ModelCalls, "__init__", lambda *given: (seen.append(given[0]), make(*given))[1]
    )

    async def held():
        hold.set(True)
        await until(lambda: seen[0].lost_to_a_hold)
        hold.set(False)
        return "late"

    hello, second = python(HELLO), python(HELLO.replace("hello", "more"))
    command = f"{hello}; PATIENCE=0.3 {second}; {second if tries_again else 'true'}"
    episode = await play(sandboxes, agent_task(command=command), Puppet("hi", held))
    fault = None if tries_again else "the agent gave up a request while the run yielded"
    assert (episode.error, episode.reward) == (fault, 0 if tries_again else None)


@pytest.mark.parametrize(
    ("then", "reward"), [("os._exit(1)", None), (HELLO + "; os._exit(1)", 0), ("os._exit(0)", 0)]
)
async def test_a_frozen_agents_timer_goes_off_only_after_its_answer(
    then, reward, hold, sandboxes, monkeypatch
):
    """So the host sees no request given up, only what the agent does next."""
    monkeypatch.setattr(model_calls, "LATE_SECONDS", 0.01)

    async def held():
        await yield_for(hold, 0.05)
        return "late"

    episode = await play(sandboxes, agent_task(command=python(f"{HELLO}; {then}")), Puppet(held))
    assert (episode.reward, len(episode.turns)) == (reward, 1)
