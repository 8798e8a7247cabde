"""Whole episodes. What the model did is scored, and what the server did is an error."""

import pytest
from aiohttp import web

from api.chat_server import FIX, SUBMIT, asks_for_a_summary, calling, play, size_of, wire_call
from envfarm.episode import Status, Stop
from envfarm.harness.loop import NO_CALL
from judge.mock_server import completion, failure, hang
from support import add_task

pytestmark = pytest.mark.vm

LOUD = wire_call("shell", {"command": "seq 2000"})


def outcome(episode):
    return episode.status, episode.stop, episode.reward, episode.retries


async def test_parallel_calls_run_in_order_and_each_gets_its_result(sandboxes, server):
    server.script = [calling(FIX, wire_call("shell", {"command": "grep -c + calc.py"}, id="look"))]
    episode = await play(sandboxes)
    assert outcome(episode) == (Status.FINISHED, Stop.SUBMITTED, 1, 0)
    results = [(m["tool_call_id"], m["content"]) for m in server.requests[1]["messages"][3:]]
    assert results == [("fix", "Wrote calc.py."), ("look", episode.turns[0].tool_calls[1].output)]
    assert results[1][1].strip() == "1"


BAD_CALLS = [
    lambda: calling(wire_call("write_file", '{"path": "calc.py", ')),
    lambda: calling(wire_call("submit", "[]")),
    lambda: calling(wire_call("submit<|channel|>")),
    lambda: calling(wire_call("submit", ""), finish_reason="length"),
    lambda: calling({"id": "a"}),
    lambda: failure(400, "Failed to call it.", code="tool_use_failed", failed_generation="<f>"),
    lambda: failure(500, "Failed to parse input at pos 9: the seed and the context length"),
    lambda: failure(500, "error parsing tool call: raw='{', err=EOF"),
    lambda: failure(400, "Could not finish the message because max_tokens was reached."),
]


async def test_malformed_calls_are_scored_and_never_tried_again(sandboxes, server):
    server.script = [bad() for bad in BAD_CALLS]
    episode = await play(sandboxes, limits={"turns": len(BAD_CALLS)})
    assert outcome(episode) == (Status.TRUNCATED, Stop.TURN_LIMIT, 0, 0)
    calls = [call for turn in episode.turns for call in turn.tool_calls]
    assert [call.failed for call in calls] == [True] * len(server.requests) == [True] * 9
    assert server.requests[-1]["messages"][-1]["content"] == calls[-2].output


async def test_empty_replies_and_refusals_are_turns_that_the_model_can_recover_from(
    sandboxes, server
):
    server.script = [
        completion(None),
        completion(" \n", tool_calls=[]),
        completion(None, refusal="I will not."),
        completion("", "content_filter"),
        completion("", "length", reasoning_content="Let me see"),
        calling(FIX),
    ]
    episode = await play(sandboxes)
    assert outcome(episode) == (Status.FINISHED, Stop.SUBMITTED, 1, 0)
    assert [turn.feedback for turn in episode.turns] == [NO_CALL] * 5 + [None] * 2
    assert (episode.turns[2].text, episode.turns[4].reasoning) == ("I will not.", "Let me see")


async def test_a_model_that_never_answers_scores_zero(sandboxes, server):
    server.answer = lambda request: completion("")
    episode = await play(sandboxes, limits={"turns": 3})
    assert outcome(episode) == (Status.TRUNCATED, Stop.TURN_LIMIT, 0, 0)


def cut(server):
    server.http[-1].transport.abort()
    return calling(SUBMIT)


async def cut_midway(server):
    response = web.StreamResponse(headers={"Content-Length": "999"})
    await response.prepare(server.http[-1])
    await response.write(b'{"choices": [')
    server.http[-1].transport.close()
    return response


FAULTS = {
    "429": lambda server: failure(429),
    "500": lambda server: failure(500, "Context size has been exceeded."),
    "cut": cut,
    "cut midway": cut_midway,
    "aborted": lambda server: completion("", "abort"),
}


async def test_faults_that_pass_leave_no_trace_in_the_episode(sandboxes, server):
    server.script = [calling(FIX), *(lambda _, f=f: f(server) for f in FAULTS.values())]
    episode = await play(sandboxes)
    assert outcome(episode) == (Status.FINISHED, Stop.SUBMITTED, 1, 0)
    assert len(episode.turns) == 2 and server.requests[1:] == [server.requests[1]] * 6


@pytest.mark.parametrize("fault", [*FAULTS.values(), hang], ids=[*FAULTS, "silence"])
async def test_a_fault_that_lasts_is_an_error_and_never_a_zero(sandboxes, server, fault):
    server.answer = lambda request: fault(server)
    api = {"retries": 1} | ({"timeout": 0.05} if fault is hang else {})
    episode = await play(sandboxes, api, errors={"retries": 1})
    assert outcome(episode) == (Status.ERROR, None, None, 1)
    assert "tried 2 times" in episode.error


async def test_a_wait_for_a_rate_limit_is_not_on_the_episodes_clock(sandboxes, server):
    server.script = [calling(wire_call("list_dir", {"path": "."}))]
    server.script += [failure(429, headers={"Retry-After": "1.5"}), calling(FIX)]
    episode = await play(sandboxes, limits={"seconds": 1.0})
    assert outcome(episode) == (Status.FINISHED, Stop.SUBMITTED, 1, 0)
    assert server.times[2] - server.times[1] >= 1.5


OVERFLOWS = {
    "prompt": lambda request, size, most: (
        size > most
        and f"request ({size} tokens) exceeds the available context size ({most} tokens)"
    ),
    "prompt and reply": lambda request, size, most: (
        size + request["max_tokens"] > most
        and f"This model's maximum context length is {most} tokens, with the completion."
    ),
    "no number": lambda request, size, most: size > most and "It exceeds the context window.",
}


def with_a_context(most, overflow=OVERFLOWS["prompt"]):
    """A model that prints too much, and fixes the code only once it has read its own summary."""

    def answer(request):
        size = size_of(request)
        if complaint := overflow(request, size, most):
            return failure(400, complaint)
        if asks_for_a_summary(request):
            return completion("The sign is wrong.", tokens=(size, 5))
        has_read_it = "The sign is wrong." in request["messages"][1]["content"]
        return calling(*([FIX, SUBMIT] if has_read_it else [LOUD]), tokens=(size, 20))

    return answer


@pytest.mark.parametrize("overflow", OVERFLOWS.values(), ids=OVERFLOWS)
async def test_a_servers_overflow_leads_to_a_summary(sandboxes, server, overflow):
    server.answer = with_a_context(8000, overflow)
    episode = await play(sandboxes)
    assert outcome(episode) == (Status.FINISHED, Stop.SUBMITTED, 1, 0)
    assert [turn.text for turn in episode.turns if turn.is_summary] == ["The sign is wrong."]


async def test_the_runs_own_limit_leads_to_a_summary(sandboxes, server):
    server.answer = with_a_context(10**6)
    episode = await play(sandboxes, limits={"tokens": 12000})
    assert outcome(episode) == (Status.FINISHED, Stop.SUBMITTED, 1, 0)
    assert max(map(size_of, server.requests)) < 12000


@pytest.mark.parametrize(
    "refusal",
    [
        {"status": 400, "code": "context_length_exceeded"},
        {"status": 413},
        {"status": 400, "code": "content_filter"},
    ],
    ids=["overflow", "too large", "filtered"],
)
async def test_output_that_the_server_will_not_take_is_a_scored_truncation(
    sandboxes, server, refusal
):
    server.script, server.answer = [calling(FIX, LOUD)], lambda request: failure(**refusal)
    episode = await play(sandboxes, limits={"summaries": 0})
    assert outcome(episode) == (Status.TRUNCATED, Stop.TOKEN_LIMIT, 1, 0)


@pytest.mark.parametrize(("context", "limit"), [(5000, 32768), (10**6, 5000), (10**6, 1000)])
async def test_an_opening_that_does_not_fit_is_an_error(sandboxes, server, context, limit):
    server.answer, task = with_a_context(context), add_task(instruction="Fix add. " * 2000)
    episode = await play(sandboxes, task=task, limits={"tokens": limit}, errors={"retries": 0})
    assert outcome(episode) == (Status.ERROR, None, None, 0)
    assert str(min(context, limit)) in episode.error
