"""What an agent can make the host spend, and who is blamed when a request is not answered."""

import asyncio
from contextlib import contextmanager

import pytest

from envfarm.config import Limits
from envfarm.episode import Stop
from envfarm.errors import BudgetSpent, PolicyError
from envfarm.policy.protocol import Reply
from envfarm.policy.responder import Refusal
from envfarm.serving.recording import Recording
from recording.chats import LS, OPENING, Canned, answered, ask, record, sizes, user


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def held(recording, policy, *chats):
    policy.gate.clear()
    tasks = [asyncio.create_task(ask(recording, chat)) for chat in chats]
    await settle()
    return tasks


async def test_the_request_after_the_last_turn_ends_the_episode_and_brings_its_outputs():
    recording = record(Canned(Reply(calls=[LS])), turns=1)
    messages = OPENING + answered(await ask(recording), "a.py")
    assert not recording.ended.is_set()
    with pytest.raises(Refusal, match="ended"):
        await ask(recording, messages)
    assert (recording.stop, recording.failure) == (Stop.TURN_LIMIT, None)
    assert recording.ended.is_set() and recording.turns[0].tool_calls[0].output == "a.py"


@pytest.mark.parametrize(("limits", "running", "answers"), [({"turns": 3}, 3, 3), ({}, 8, 20)])
async def test_a_flood_waits_and_gets_no_more_than_its_turns(limits, running, answers):
    recording = record(policy := Canned(), **limits)
    tasks = await held(recording, policy, *[OPENING] * 20)
    assert len(policy.requests) == running
    policy.gate.set()
    await asyncio.gather(*tasks, return_exceptions=True)
    assert len(recording.turns) == len(policy.requests) == answers
    assert len(policy.released) == max(answers - 8, 0)
    recording.close()
    assert len(set(policy.released)) == answers


async def test_an_agent_that_always_rewrites_is_bounded_by_all_its_tokens():
    recording = record(tokens=100, summaries=2)
    with pytest.raises(Refusal, match="ended"):
        for number in range(50):
            await ask(recording, [user(f"{number:060}")])
    assert (recording.stop, len(recording.turns)) == (Stop.TOKEN_LIMIT, 5)


@pytest.mark.parametrize("size", [100, 10**6])
@pytest.mark.parametrize("compacts", [True, False])
async def test_a_full_context_is_refused_and_truncates_only_an_agent_that_quits(size, compacts):
    recording = record(tokens=100)
    messages = OPENING + answered(await ask(recording), "x" * size)
    with pytest.raises(Refusal, match="maximum context length is 100") as refused:
        await ask(recording, messages)
    assert refused.value.code == "context_length_exceeded" and not recording.turns[0].feedback
    if compacts:
        await ask(recording, [user("Summary.")])
    recording.close()
    assert recording.stop == (None if compacts else Stop.TOKEN_LIMIT)


async def test_reasoning_that_the_agent_dropped_does_not_fill_its_context():
    recording = record(Canned(Reply("Yes.", reasoning="h" * 70)), tokens=100)
    said, heard = answered(await ask(recording), "x" * 30)
    await ask(recording, [*OPENING, said | {"reasoning_content": None}, heard])
    assert sizes(recording) == [1, 1]


async def test_a_cancelled_request_adds_nothing_and_cannot_be_repeated_for_ever():
    recording = record(policy := Canned(), turns=4)
    messages = OPENING + answered(await ask(recording), "Go on.")
    before, tries = recording.turns, 0

    async def give_up():
        [task] = await held(recording, policy, messages)
        task.cancel()
        await asyncio.wait([task])
        policy.gate.set()

    await give_up()
    assert recording.turns == before
    await ask(recording, messages)
    assert sizes(recording) == [2]
    while not recording.stop and (tries := tries + 1) < 100:
        await give_up()
    assert (recording.stop, tries) == (Stop.TURN_LIMIT, 19)


@pytest.mark.parametrize("kind", [PolicyError, BudgetSpent, KeyError])
async def test_a_failure_is_the_hosts_to_know(kind):
    recording = record(Canned(kind("engine at 10.0.0.1")))
    with pytest.raises(PolicyError, match=r"^the model is not available$"):
        await ask(recording)
    assert type(recording.failure) is (BudgetSpent if kind is BudgetSpent else PolicyError)
    assert "10.0.0.1" in str(recording.failure) and recording.ended.is_set()
    assert not (recording.stop or recording.turns or recording.contexts)


async def test_a_slow_engine_is_a_failure():
    recording = record(policy := Canned(), reply_seconds=0.01)
    await asyncio.gather(*await held(recording, policy, OPENING), return_exceptions=True)
    assert "no reply within" in str(recording.failure)


@pytest.mark.parametrize("is_about_to_answer", [True, False])
async def test_closing_gives_up_what_is_in_flight(is_about_to_answer):
    recording = record(policy := Canned())
    tasks = await held(recording, policy, *[OPENING] * 10)
    if is_about_to_answer:
        policy.gate.set()
    recording.close()
    assert {type(e) for e in await asyncio.gather(*tasks, return_exceptions=True)} == {Refusal}
    assert not (recording.turns or recording.failure or recording.stop)
    assert len(policy.released) == len(policy.requests) == 8


async def test_the_distribution_and_the_seeds_are_the_runs():
    async def decodings(seed, texts):
        recording = record(policy := Canned(), seed)
        for text in texts:
            await ask(recording, [user(text)], temperature=0, top_p=0.5, seed=1, max_tokens=7)
        return [request.decoding for request in policy.requests]

    a, b, again = await decodings(0, "aba")
    assert (a.temperature, a.top_p, a.max_tokens) == (None, None, 7)
    assert await decodings(0, "baa") == [b, a, again]
    assert len({a, b, again, *await decodings(1, "a")}) == 4


async def test_overlapping_requests_are_one_stretch_of_asking():
    events, policy = [], Canned()

    @contextmanager
    def asking():
        events.append("begin")
        yield
        events.append("end")

    recording = Recording(policy, Limits(), 0, asking)
    tasks = await held(recording, policy, OPENING, OPENING)
    policy.gate.set()
    await asyncio.gather(*tasks)
    assert events == ["begin", "end"] and recording.model_seconds > 0
