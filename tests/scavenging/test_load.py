"""What a server says of its load, and what a run makes of that."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from envfarm.config.serve import engine_ports
from envfarm.errors import InputError
from envfarm.farm import admission, hangs
from envfarm.farm.admission import MemoryBudget, State
from envfarm.serving import access, load, queueing
from envfarm.serving.load import LoadWatch
from scavenging.live import beside, live, stands_still
from serving.scripted import until

KEY = "a-long-enough-key"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(load, "_RETRY_SECONDS", 0.01)
    # So that only a change is told.
    monkeypatch.setattr(queueing, "BEAT_SECONDS", 1000)


async def test_it_is_busy_from_that_many_requests_on_and_a_watch_is_none(hold):
    async with live(busy_requests=2) as server, server.request():
        watch = LoadWatch(server.url)
        async with beside(watch.follow(hold)):
            assert not (await watch.first()).busy
            assert (server.queue.taken, hold.seconds) == (1, 0)
            async with server.request():
                await until(lambda: hold.is_on)
            await until(lambda: not hold.is_on)


async def test_a_watch_outlasts_client_seconds_and_gets_beats(hold, monkeypatch, caplog):
    monkeypatch.setattr(queueing, "BEAT_SECONDS", 0.05)
    beats = []
    hold.set = beats.append
    async with live(client_seconds=0.1) as server, beside(LoadWatch(server.url).follow(hold)):
        await until(lambda: len(beats) > 5)
    assert not (any(beats) or caplog.messages)


async def test_a_draining_server_is_busy_to_its_last_request_and_waits_for_no_watch(hold, caplog):
    async with AsyncExitStack() as serving, asyncio.timeout(60):
        server = await serving.enter_async_context(live(drain_seconds=1000))
        async with beside(LoadWatch(server.url).follow(hold)):
            async with server.request():
                await until(lambda: hold.is_on)
                draining = asyncio.create_task(serving.aclose())
                assert await stands_still(draining, 0.1) and hold.is_on
            await draining
            await until(lambda: not hold.is_on)
            assert caplog.messages == [f"{server.url} is not running; the run goes on"]
            async with live(port=server.port) as server, server.request():
                await until(lambda: hold.is_on)


async def test_a_run_waits_for_a_server_that_is_silent_or_has_a_new_key(hold, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(load, "_SILENCE_SECONDS", 0.05)
        # As a server does while it loads its model.
        with access.listen("127.0.0.1", 0) as listener:
            port = listener.getsockname()[1]
            async with beside(LoadWatch(f"http://127.0.0.1:{port}").follow(hold)):
                await until(lambda: hold.is_on)
    hold.set(False)
    async with live(key=KEY.encode()) as server, beside(LoadWatch(server.url).follow(hold)):
        await until(lambda: hold.is_on)
    assert "silent for 0.05 s; the run waits for it" in caplog.messages[0]
    assert "set ENVFARM_API_KEY to the server's key; the run waits" in caplog.messages[1]


async def test_at_the_start_a_wrong_key_or_url_is_bad_input(monkeypatch):
    async with live("vllm:http://a:81, https://b", KEY.encode()) as server:
        monkeypatch.setenv("ENVFARM_API_KEY", KEY + "x")
        with pytest.raises(InputError, match="set ENVFARM_API_KEY") as refusal:
            await LoadWatch(server.url).first()
        assert KEY not in str(refusal.value)
        monkeypatch.setenv("ENVFARM_API_KEY", KEY)
        assert (await LoadWatch(server.url + "/").first()).engine_ports == [81, 443]
        with pytest.raises(InputError, match="does not answer as `envfarm serve` does"):
            await LoadWatch(server.url + "/chat").first()
    with pytest.raises(InputError, match="is not running"):
        await LoadWatch(server.url).first()


def test_only_engines_have_ports():
    assert engine_ports("sglang:http://a,http://[::1]:9/v1,http://b:x,") == [80, 9]
    assert engine_ports("hf:http://a:1") == []


async def test_the_deadlines_of_replies_and_of_plugins_leave_out_the_hold(hold):
    async def reply():
        async with hold.timeout(0.02):
            await asyncio.Future()

    async def plugin():
        with pytest.raises(hangs.Hung):
            await hangs.within(0.02, asyncio.Event().wait())

    hold.set(True)
    replying, working = asyncio.create_task(reply()), asyncio.create_task(plugin())
    assert await stands_still(replying, 0.15) and not working.done()
    hold.set(False)
    await working
    with pytest.raises(TimeoutError):
        await replying


async def test_a_hold_is_not_a_stall_that_lets_vms_past_the_memory_budget(hold, monkeypatch):
    monkeypatch.setattr(admission, "STALL_SECONDS", 0.01)
    monkeypatch.setattr(admission, "_LEAST_PARKED_SECONDS", 0.001)
    budget = MemoryBudget(100, at_once=2)
    budget.report("held in a call", State.WORKING, 100)
    hold.set(True)
    async with beside(budget.admit("a grader's", 100, is_urgent=True)) as waiter:
        assert await stands_still(waiter, 0.1)
        hold.set(False)
        await waiter
