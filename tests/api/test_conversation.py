"""What is sent, and what is made of the answers, with no VM."""

import json
from itertools import count

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from api.chat_server import (
    SUBMIT,
    TOOLS,
    api_policy,
    calling,
    check_history,
    converse,
    size_of,
    wire_call,
)
from envfarm.errors import InputError, PolicyError
from envfarm.policy.openai.answer import read_answer
from envfarm.policy.openai.complaint import read_complaint
from envfarm.policy.openai.wire import read_response
from envfarm.policy.protocol import Call
from envfarm.policy.window import NoRoom
from judge.mock_server import completion, failure


@pytest.fixture
async def policy(server):
    async with api_policy() as policy:
        yield policy


@pytest.mark.parametrize(
    ("turn_tokens", "limit", "asked"), [(None, 10**5, 16384), (1024, 10**5, 1024), (None, 900, 870)]
)
async def test_a_turn_has_room_to_reason_unless_it_is_limited(server, turn_tokens, limit, asked):
    async with api_policy(turn_tokens) as policy:
        await converse(policy, limit, summary_request=None).reply([])
    [request] = server.requests
    assert request["max_tokens"] == pytest.approx(asked, abs=20)
    assert (request["model"], request["tools"], request["temperature"]) == ("tiny", TOOLS, 1)


async def test_a_models_cap_and_its_dialect_are_learned_once(server, policy):
    def answer(request):
        if "max_tokens" in request:
            return failure(400, "Unsupported: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if request["max_completion_tokens"] > 4096:
            return failure(400, "Error 400: max_tokens: 16384 > 4,096, the most for this model")
        return calling(SUBMIT)

    server.answer = answer
    await converse(policy).reply([])
    learning = len(server.requests)
    await converse(policy).reply([])
    assert [request["max_completion_tokens"] for request in server.requests[learning:]] == [4096]


async def test_ids_that_are_missing_or_repeated_are_replaced_and_the_calls_run(server, policy):
    server.script = [calling(*(wire_call("submit", id=id) for id in ("a", "a", "", None, 7)))]
    conversation = converse(policy)
    assert (await conversation.reply([])).calls == [Call("submit")] * 5
    await conversation.reply(["", "b", "c", "d", "\ud800"])
    first, *others = (call["id"] for call in server.requests[1]["messages"][2]["tool_calls"])
    assert first == "a" and all(id.isalnum() and len(id) == 9 for id in others)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
async def test_reasoning_and_its_signatures_go_back_as_they_came(server, policy, field):
    thoughts = {field: "Hm.", "reasoning_details": [{"data": "sealed"}]}
    call = wire_call("submit", extra_content={"google": {"thought_signature": "sig"}})
    server.script = [calling(call | {"index": 0}, annotations=[], **thoughts)]
    conversation = converse(policy)
    assert (await conversation.reply([])).reasoning == "Hm."
    await conversation.reply(["ok"])
    said = {"role": "assistant", "content": None, "tool_calls": [call], **thoughts}
    assert server.requests[1]["messages"][2] == said


async def test_reasoning_is_kept_from_a_server_that_refuses_it(server, policy):
    server.script = [
        calling(SUBMIT, reasoning_content="Hm."),
        failure(400, "property 'reasoning_content' is unsupported"),
    ]
    conversation = converse(policy)
    await conversation.reply([])
    assert (await conversation.reply(["ok"])).calls
    assert "Hm." not in json.dumps(server.requests[2])


async def test_reasoning_in_the_text_is_told_apart(server, policy):
    server.script = [completion("<think>Hm.</think>\nDone.")]
    reply = await converse(policy).reply([])
    assert (reply.reasoning, reply.text) == ("Hm.", "Done.")


async def test_hidden_reasoning_takes_no_room_and_the_summary_gets_some_for_it(server, policy):
    hidden = {"completion_tokens_details": {"reasoning_tokens": 2980}}
    server.script = [calling(SUBMIT, tokens=(900, 2990), usage=hidden)]
    conversation = converse(policy, 4000)
    reply = await conversation.reply([])
    assert (reply.sampled_tokens, reply.out_of_tokens) == (2990, False)
    await conversation.summarise()
    assert server.requests[1]["max_tokens"] == 1000 + 16384


async def test_a_summary_sees_the_last_calls_but_makes_none(server):
    server.script = [calling(wire_call("shell", {"command": "make"}))]
    async with api_policy(extra_body={"tool_choice": "required"}) as policy:
        conversation = converse(policy, summary_tokens=300)
        await conversation.reply([])
        assert not (await conversation.summarise()).calls
    assert [request["tool_choice"] for request in server.requests] == ["required", "none"]
    assert "make" in server.requests[1]["messages"][-2]["content"]
    assert server.requests[1]["max_tokens"] == 300


async def test_an_overflow_leaves_the_history_and_teaches_other_episodes(server, policy):
    server.script = [calling(SUBMIT), failure(400, "The maximum context length is 2000 tokens.")]
    conversation = converse(policy)
    await conversation.reply([])
    with pytest.raises(NoRoom):
        await conversation.reply(["long"])
    await conversation.reply(["short"])
    assert server.requests[2]["messages"][:-1] == server.requests[1]["messages"][:-1]
    await converse(policy).reply([])
    assert server.requests[3]["max_tokens"] < 1500


@pytest.mark.parametrize("told", ["The maximum context length is 3000.", "Over the context size."])
async def test_a_context_that_filled_before_its_size_was_known_is_still_summed_up(
    server, policy, told
):
    def answer(request):
        size = size_of(request)
        return failure(400, told) if size > 3000 else completion("word " * 200, tokens=(size, 340))

    server.answer, conversation = answer, converse(policy)
    await conversation.reply([])
    with pytest.raises(NoRoom):
        for number in range(20):
            await conversation.reply([f"result {number}"])
    assert (await conversation.summarise()).text
    messages = server.requests[-1]["messages"]
    assert messages[1]["content"] == "Fix add." and len(messages) > 10
    assert messages[-3]["content"] == f"result {number - 1}"


async def test_a_web_page_for_a_first_answer_is_a_wrong_url(server, policy):
    server.answer = lambda request: web.Response(text="<html>", content_type="text/html")
    with pytest.raises(PolicyError):
        await converse(policy).reply([])
    with pytest.raises(InputError, match="a web page; check the model's name, and that the base"):
        policy.check_access()
    assert len(server.requests) == 1


@pytest.mark.parametrize("status", [400, 422])
async def test_a_refusal_that_may_be_one_tasks_own_does_not_end_the_run(server, policy, status):
    server.script = [failure(status, "Invalid prompt.")]
    with pytest.raises(PolicyError, match="Invalid prompt"):
        await converse(policy).reply([])
    policy.check_access()


async def test_a_completion_shows_that_an_earlier_refusal_was_no_bad_setting(server, policy):
    server.script = [failure(403)]
    with pytest.raises(PolicyError):
        await converse(policy).reply([])
    await converse(policy).reply([])
    policy.check_access()


async def test_a_size_named_to_one_episode_fails_no_opening_that_the_server_takes(server, policy):
    server.script = [calling(SUBMIT), failure(400, "The maximum context length is 512 tokens.")]
    conversation = converse(policy)
    await conversation.reply([])
    with pytest.raises(NoRoom):
        await conversation.reply(["long"])
    server.answer = lambda request: calling(SUBMIT, tokens=(size_of(request), 3))
    conversation = converse(policy, instruction="Fix add. " * 600)
    assert not (await conversation.reply([])).out_of_tokens
    assert (await conversation.reply(["ok"])).calls


async def test_an_opening_far_over_the_limit_is_not_sent_and_its_size_is_told(server, policy):
    with pytest.raises(NoRoom, match=r"prompt of 10\d\d tokens"):
        await converse(policy, 100, instruction="x" * 4000).reply([])
    assert not server.requests


async def test_a_call_that_a_router_reports_as_an_error_is_not_tried_again(server, policy):
    ending = {"finish_reason": "error", "native_finish_reason": "MALFORMED_FUNCTION_CALL"}
    server.script = [web.json_response({"choices": [{"message": {"content": ""}, **ending}]})]
    assert not (await converse(policy).reply([])).calls
    assert len(server.requests) == 1


async def test_a_server_that_drops_the_tools_is_pointed_out_once(server, policy, caplog):
    server.answer = lambda request: completion("What tools?", tokens=(5, 3))
    for _ in range(2):
        await converse(policy).reply([])
    assert caplog.text.count("check its chat template") == 1


@pytest.mark.parametrize(
    ("message", "tokens", "counts_the_reply"),
    [
        ("This model's maximum context length is 8192 tokens. You sent 8545.", 8192, False),
        ("maximum context length is 6048 tokens (568 in messages, 6048 in completion)", 6048, True),
        ("request (2193 tokens) exceeds the available context size (1024 tokens)", 1024, False),
        ("The input (5000 tokens) is longer than the model's context length (4096)", 4096, False),
        ("prompt is too long: 213462 tokens > 200000 maximum", 200000, False),
        ("input and `max_tokens` exceed context limit: 197202 + 21333 > 200000", 200000, True),
        ("count (1196265) exceeds the maximum number of tokens allowed (1048575)", 1048575, False),
        ("This model's maximum prompt length is 131072 but it has 537812 tokens", 131072, False),
        ("9000 tokens, too large for model with 8000 maximum context length", 8000, False),
        (
            "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens)",
            8186,
            False,
        ),
        ("`inputs` tokens + `max_new_tokens` must be <= 8192. Given: 1360 `inputs`", 8192, True),
        ("`inputs` must have less than 4096 tokens. Given: 5000", 4096, False),
        ("The context window is 128,000 tokens", 128000, False),
        ("Please reduce the length of the messages or completion.", None, True),
    ],
)
def test_the_size_of_a_context_is_read_from_a_complaint(message, tokens, counts_the_reply):
    complaint = read_complaint(400, json.dumps({"error": {"message": message}}).encode())
    assert complaint.too_long
    assert (complaint.context_tokens, complaint.counts_the_reply) == (tokens, counts_the_reply)


TEXT = st.text(st.characters() | st.just("\ud800"), max_size=5)
JSON = st.recursive(
    st.none() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=3,
)
ODD = st.sampled_from(['{"a": 1e999}', '{"a": NaN}', '{"a":' * 5000, '{"a": "\\ud800"}', "", " "])
FUNCTION = st.fixed_dictionaries({"name": TEXT, "arguments": ODD | JSON | JSON.map(json.dumps)})
CALL = st.fixed_dictionaries({"id": st.just("c00000000") | JSON, "function": FUNCTION})


@settings(max_examples=60)
@given(st.none() | TEXT, st.lists(CALL | JSON, max_size=3), st.sampled_from(["stop", "length"]))
def test_any_calls_are_read_and_leave_a_history_that_servers_take(content, calls, finish_reason):
    choice = {"message": {"content": content, "tool_calls": calls}, "finish_reason": finish_reason}
    response = read_response(json.dumps({"choices": [choice]}).encode())
    answer = read_answer(response, (f"c{number:08}" for number in count()), str)
    assert len(answer.reply.calls) == len(calls)
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "ok"}
        for call in answer.message.get("tool_calls", ())
    ]
    check_history([answer.message, *(results or [{"role": "user", "content": "go on"}])])
