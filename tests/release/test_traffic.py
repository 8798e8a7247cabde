"""Routing, with scripted models so that they can fail, hang or take their time."""

import asyncio
from dataclasses import replace
from itertools import count
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from envfarm.errors import PolicyError
from envfarm.policy.protocol import Reply
from envfarm.policy.responder import ChatRequest, Origin, Piece, Refusal
from envfarm.release import traffic as module
from envfarm.release.traffic import Contest, Traffic
from envfarm.release.trial import Timing
from serving.scripted import Scripted
from support import until

NUMBERS = count()


class Model(Scripted):
    def __init__(self, id_, **script):
        super().__init__(**script)
        self.id = id_

    async def answer(self, request, listener):
        return replace(await self.chat(request, listener), model=self.id)


def contest_with(candidate, share=1.0, mirror=0.0, current=None):
    traffic, trial = Traffic(current or Model("old")), Mock()
    traffic.hold(Contest(candidate, trial, share, mirror))
    return traffic, trial


def request(*turns, **origin):
    roles = ("user", "assistant")
    messages = [{"role": roles[n % 2], "content": text} for n, text in enumerate(turns or ["hi"])]
    return ChatRequest(messages, origin=Origin(f"answer-{next(NUMBERS)}", **origin))


async def test_a_user_or_else_a_conversation_stays_on_one_side():
    traffic, _ = contest_with(Model("new"), share=0.25)

    async def sides(make):
        return [(await traffic.chat(make(f"{number}"))).model for number in range(200)]

    by_user = await sides(lambda name: request("a", user=name))
    assert by_user == await sides(lambda name: request("b", user=name))
    by_opening = await sides(request)
    assert by_opening == await sides(lambda text: request(text, "hello", "and then?"))
    assert 30 < by_user.count("new") < 70 and 30 < by_opening.count("new") < 70
    traffic.hold(Contest(Model("newer"), Mock(), 0.25, 0))
    next_time = await sides(lambda name: request(user=name))
    assert [side == "old" for side in next_time] != [side == "old" for side in by_user]


@pytest.mark.parametrize("error", [PolicyError("not finite"), Refusal("secret"), KeyError()])
async def test_a_failure_falls_back_and_counts_against_the_candidate(error):
    traffic, trial = contest_with(Model("new", error=error))
    asked = request()
    assert (await traffic.chat(asked)).model == "old"
    [(by_candidate, _, cause)] = (call.args for call in trial.failed.mock_calls)
    assert by_candidate and "secret" not in cause
    traffic.rated(asked.origin.answer, "old", 1.0)
    assert not trial.rated.called and not trial.answered.called


async def test_a_stream_falls_back_only_before_its_first_piece():
    traffic, _ = contest_with(Model("new", error=PolicyError("late")))
    with pytest.raises(PolicyError):
        await traffic.chat(request(), Mock())
    traffic, _ = contest_with(Model("new", pieces=(), error=PolicyError("early")))
    assert (await traffic.chat(request(), Mock())).model == "old"


async def test_a_request_that_both_refuse_counts_against_neither():
    both = {"error": Refusal("too long")}
    traffic, trial = contest_with(Model("new", **both), current=Model("old", **both))
    with pytest.raises(Refusal):
        await traffic.chat(request())
    assert not trial.mock_calls


@pytest.mark.parametrize("tokens", [3, 30])
async def test_a_longer_answer_is_not_slower(monkeypatch, tokens):
    clock = iter([0, 5, 5 + 2 * (tokens - 1)])
    monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    long = Model("new", pieces=[Piece("a")] * tokens, reply=Reply("", sampled_tokens=tokens))
    traffic, trial = contest_with(long)
    await traffic.chat(request())
    assert trial.answered.call_args.args[2] == Timing(first_token=5, next_token=2)


async def test_a_request_that_its_client_gives_up_on_is_still_timed():
    traffic, trial = contest_with(hung := Model("new", pieces=()))
    hung.gate.clear()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await traffic.chat(request())
    assert trial.answered.call_args.args[2].first_token > 0


async def test_mirrors_are_bounded_hold_nobody_up_and_end_with_the_gate():
    traffic, _ = contest_with(hung := Model("new"), share=0, mirror=1)
    hung.gate.clear()
    assert {(await traffic.chat(request())).model for _ in range(20)} == {"old"}
    assert hung.running == 4
    traffic.hold(None)
    await until(lambda: not hung.running)


async def test_a_conversation_is_mirrored_whole_or_not_at_all():
    traffic, trial = contest_with(Model("new"), share=0, mirror=0.5)
    copies = []
    for opening in map(str, range(20)):
        trial.reset_mock()
        for turns in range(3):
            await traffic.chat(request(opening, *["a", "b"] * turns, user="one"))
            await asyncio.gather(*traffic.contest.mirrored)
        copies.append(sum(call.args[0] for call in trial.answered.mock_calls))
    assert set(copies) == {0, 3}


async def test_the_test_route_never_falls_back_and_is_no_evidence_on_a_share():
    traffic, trial = contest_with(Model("new", error=PolicyError("broken")), share=0.5)
    with pytest.raises(PolicyError):
        await traffic.chat(request(model="candidate"))
    assert not trial.mock_calls
    traffic.hold(None)
    with pytest.raises(Refusal, match="no candidate is on the test route"):
        await traffic.chat(request(model="candidate"))
