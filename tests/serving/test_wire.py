import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envfarm.errors import PolicyError
from envfarm.policy.protocol import Call, Reply
from envfarm.policy.responder import Decoding, Piece, Refusal
from envfarm.serving.bodies import ChatBody, TextBody
from serving.scripted import HELLO, Scripted, connected, exchange, post, until

TOOL = {"type": "function", "function": {"name": "ls", "parameters": {"type": "object"}}}
CALL = {"id": "a", "type": "function", "function": {"name": "ls", "arguments": "{}"}}


def asked(**fields):
    return ChatBody.parse(json.dumps(HELLO | fields).encode()).requests()


def test_messages_reach_a_responder_in_one_plain_shape():
    parts = [{"type": "text", "text": "a", "cache_control": {}}, {"type": "text", "text": "b"}]
    said = {"role": "assistant", "content": None, "tool_calls": [CALL | {"index": 0}]}
    [request] = asked(
        messages=[
            {"role": "developer", "content": parts},
            said | {"reasoning": "hm", "function_call": None, "annotations": []},
            {"role": "tool", "tool_call_id": "a", "content": "x"},
        ],
        tools=[TOOL],
        tool_choice={"type": "function", "function": {"name": "ls"}},
        stop="END",
        max_completion_tokens=9,
        temperature=0,
        seed=5,
        top_p=None,
        user="me",
        presence_penalty=0.0,
        logit_bias=None,
    )
    assert request.messages == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [CALL]},
        {"role": "tool", "content": "x", "tool_call_id": "a"},
    ]
    assert (request.tools, request.required) == ([TOOL], ["ls"])
    assert request.decoding == Decoding(9, 0, None, ("END",), 5)
    assert asked(tools=[TOOL], tool_choice="none")[0].tools == []
    assert len({each.decoding.seed for seed in (-1, 1, 2) for each in asked(n=2, seed=seed)}) == 6


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"temprature": 1}, "temprature"),
        ({"temperature": "1"}, "temperature"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stop": [""]}, "stop[0]"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"messages": []}, "messages"),
        ({"messages": HELLO["messages"] * 10_001}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, param):
    with pytest.raises(Refusal, match=param.replace("[", r"\[")) as caught:
        asked(**fields)
    assert (caught.value.param, caught.value.status) == (param, 400)


KEYS = st.sampled_from([*ChatBody.model_fields, "prompt", "type", "role", "content", "function"])
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 1, 0.5, "", "user", "text", "function", "required"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.heavy
@settings(max_examples=300)
@given(KEYS, VALUES)
def test_any_value_is_taken_or_refused(key, value):
    for kind, base in ((ChatBody, HELLO), (TextBody, {"prompt": "a"})):
        with suppress(Refusal):
            assert kind.parse(json.dumps(base | {key: value}).encode()).requests()


async def test_a_stream_brings_what_its_pieces_left_out():
    calls = [Call("x", malformed="no"), Call("ls", {"path": "é"})]
    responder = Scripted([Piece(reasoning="h"), Piece("He")], Reply("Hey", calls, 5, False, "hm"))
    options = {"stream": True, "stream_options": {"include_usage": True}}
    _, whole = await exchange(responder, post(HELLO))
    _, [*chunks, usage, done] = await exchange(responder, post(HELLO | options))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    message = whole["choices"][0]["message"]
    for key, text in (("content", "Hey"), ("reasoning_content", "hm"), ("role", "assistant")):
        assert "".join(delta.get(key) or "" for delta in deltas) == message[key] == text
    assert deltas[-2]["tool_calls"] == [{"index": 0} | message["tool_calls"][0]]
    assert message["tool_calls"][0]["function"] == {"name": "ls", "arguments": '{"path": "é"}'}
    assert (usage["usage"], usage["choices"], done) == (whole["usage"], [], b"[DONE]")
    assert chunks[-1]["weight_versions"] == whole["weight_versions"] == [3, 4]
    assert len({chunk["id"] for chunk in [*chunks, usage, whole]}) == 2


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (post(b"{"), 400),
        (post(b"[" * 10_000), 400),
        (post(b'{"temperature": NaN}'), 400),
        (post(HELLO, "/v1/completions"), 404),
        (b"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: 99999999\r\n\r\n", 413),
    ],
    ids=["cut", "deep", "nan", "route", "large"],
)
async def test_a_bad_request_never_reaches_the_responder(sent, status):
    async with connected(responder := Scripted()) as (reader, writer, _):
        writer.write(sent)
        assert int((await reader.readline()).split()[1]) == status
    assert not responder.requests


async def test_a_failure_has_its_status_until_a_stream_has_begun():
    full = Scripted([], error=Refusal("too long", "context_length_exceeded", "messages"))
    status, body = await exchange(full, post(HELLO | {"stream": True}))
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
    broken = Scripted(error=PolicyError("http://secret:8000 is down"))
    status, body = await exchange(broken, post(HELLO))
    assert status == 503 and "secret" not in str(body)
    status, events = await exchange(broken, post(HELLO | {"stream": True}))
    assert (status, events[-1]) == (200, body)


@pytest.mark.parametrize("who", ["client", "host"])
async def test_the_end_of_a_connection_cancels_its_request(who):
    responder = Scripted()
    responder.gate.clear()
    async with connected(responder) as (_, writer, serving):
        writer.write(post(HELLO | {"n": 3}))
        await until(lambda: responder.running == 3)
        serving.cancel() if who == "host" else writer.close()
        await until(serving.done)
        assert responder.running == 0
