"""An agent program on `openai:`, against a scripted server."""

import asyncio
import json

import pytest

from api.chat_server import ChatServer, api_policy, calling
from api.chat_server import wire_call as served_call
from envfarm.errors import BudgetSpent, InputError, PolicyError
from envfarm.policy.openai import waiting
from envfarm.policy.responder import ChatRequest, Refusal
from judge.conftest import no_real_server  # noqa: F401
from judge.mock_server import completion, failure, hang, serving
from recording.chats import OPENING, TOOLS, answered, ask, output, record, sizes, tool, user
from support import until

KEY = "sk-very-secret-key"


@pytest.fixture
async def server(no_real_server, monkeypatch):  # noqa: F811
    monkeypatch.setattr(waiting, "_FIRST_SECONDS", 0.0001)
    async with serving(ChatServer()) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        server.answer = lambda _: completion("Fine.")
        yield server
    assert server.bad_histories == []


@pytest.fixture
async def policy(server):
    async with api_policy(retries=1) as policy:
        yield policy


async def test_only_known_fields_go_out_with_the_runs_model_and_settings(server, policy):
    odd = {"cache_control": {"type": "ephemeral"}}
    messages, tools = [user("Hi.") | odd], [tool("shell", **odd) | {"server_url": "x"}]
    await ask(record(policy), messages, tools, temperature=0, top_p=0.1, seed=1, max_tokens=10**9)
    [sent] = server.requests
    assert sent.pop("seed") != 1 and server.http[0].headers["Authorization"] == f"Bearer {KEY}"
    assert sent == {
        "model": "tiny",
        "messages": [user("Hi.")],
        "tools": [tool("shell")],
        "max_tokens": 16_384,
        "temperature": 1.0,
    }
    assert policy.spending().completion_tokens == 3


async def test_the_server_gets_its_own_answer_back_with_its_signatures(server, policy):
    signed = {"thinking_blocks": [{"signature": "s"}]}
    server.script = [calling(served_call("shell", {"key": KEY}, id=KEY), **signed)]
    recording = record(policy)
    response = await ask(recording)
    assert KEY not in repr(response) and response.finish == "tool_calls"
    said, _ = answered(response, "")
    said["tool_calls"][0]["id"] = "mine"
    await ask(recording, [*OPENING, said, output("mine", "a.py")])
    assert server.requests[1]["messages"][2].items() >= signed.items()
    assert (sizes(recording), recording.segments()) == ([2], [])
    assert recording.turns[0].tool_calls[0].output == "a.py"


async def test_a_malformed_call_is_text(server, policy):
    server.script = [calling(served_call("shell", '{"command": '), finish_reason="length")]
    recording = record(policy)
    response = await ask(recording)
    assert (response.reply.text, response.call_ids) == ('shell({"command": )', [])
    await ask(recording, OPENING + answered(response, "Again."))
    assert (response.finish, sizes(recording)) == ("length", [2])


async def test_a_stop_string_holds_on_a_model_that_takes_none(server, policy):
    server.script = [failure(400, "Unsupported parameter: 'stop'"), completion("One END two")]
    assert (await ask(record(policy), stop=["END"])).reply.text == "One "


@pytest.mark.parametrize("status", [400, 403, 422, 500])
async def test_a_request_that_only_itself_fails_is_refused_in_our_words(server, policy, status):
    server.answer = lambda request: (
        failure(status, f"internal {KEY}") if "Bad." in json.dumps(request) else completion("OK")
    )
    recording = record(policy)
    with pytest.raises(Refusal, match=r"^The model's server does not take this request\.$"):
        await ask(recording, [user("Bad.")])
    await ask(recording)
    assert (recording.failure, sizes(recording)) == (None, [1])


@pytest.mark.parametrize("status", [400, 401, 500, 503])
async def test_a_server_that_fails_all_requests_is_not_the_agents_fault(server, policy, status):
    server.answer = lambda _: failure(status, f"no credit for {KEY}")
    recording = record(policy)
    with pytest.raises(PolicyError, match=r"^the model is not available$"):
        await ask(recording)
    assert str(status) in str(recording.failure) and KEY not in str(recording.failure)
    if status == 401:
        with pytest.raises(InputError, match="OPENAI_API_KEY"):
            policy.check_access()


async def test_a_passing_fault_is_nobodys(server, policy):
    server.script = [failure(500), failure(500)]
    assert (await ask(record(policy))).reply.text == "Fine."


async def test_what_an_error_quotes_from_a_guest_changes_no_other_episode(server, policy):
    server.script = [failure(400, "bad tool: maximum context length is 100")]
    with pytest.raises(Refusal) as refused:
        await ask(record(policy))
    server.script = [failure(400, "bad stop ['temperature']"), failure(400, "bad temperature")]
    await ask(record(policy), stop=["temperature"])
    await ask(record(policy))
    assert refused.value.code == "context_length_exceeded"
    assert (server.requests[-1]["max_tokens"], server.requests[-1]["temperature"]) == (16_384, 1)


async def test_choices_and_formats_are_forwarded_but_no_outside_reference(server, policy):
    recording, schema = record(policy), {"$defs": {"a": {}}, "items": {"$ref": "#/$defs/a"}}
    await recording.chat(
        ChatRequest(OPENING, TOOLS, required=["shell"], parallel=False, schema=schema)
    )
    [sent] = server.requests
    assert (sent["tool_choice"], sent["parallel_tool_calls"]) == (tool("shell"), False)
    assert sent["response_format"]["json_schema"]["schema"] == schema
    with pytest.raises(Refusal, match="own parts"):
        await ask(recording, tools=[tool("a", parameters={"anyOf": [{"$ref": "other.json"}]})])
    assert len(server.requests) == 1


async def test_the_budget_holds_and_a_request_that_is_given_up_counts(server):
    async with api_policy(budget_tokens=5) as policy:
        recording, server.script = record(policy), [hang]
        task = asyncio.create_task(ask(recording))
        await until(lambda: server.requests)
        task.cancel()
        await asyncio.wait([task])
        with pytest.raises(PolicyError):
            await ask(recording)
    assert isinstance(recording.failure, BudgetSpent) and len(server.requests) == 1
