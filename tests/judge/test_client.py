"""The chat client against a server that misbehaves."""

import asyncio
import base64
import json
import socket
import traceback

import pytest
from aiohttp import web

from envfarm.errors import ModelError
from envfarm.policy.chat import PromptRefused, PromptTooLong, ReplyCutOff
from envfarm.policy.openai import endpoint
from envfarm.policy.openai.waiting import backoff, retry_after
from judge.mock_server import agree, completion, failure, hang, judge_models, serving
from support import until

HELLO = [{"role": "user", "content": "hello"}]
KEY = "sk-local/0123456789abcdef"
SCHEMA = {"type": "object", "properties": {"maxLength": {"type": "string", "maxLength": 9}}}
NOON = "Sun, 06 Nov 1994 12:00:00 GMT"


def ask(models, **options):
    return models.get("judge").complete(HELLO, **options)


async def error_of(models, **options):
    with pytest.raises(ModelError) as raised:
        await ask(models, **options)
    return raised.value


async def test_a_plain_request_has_nothing_that_a_model_could_reject(server, models):
    assert (await ask(models)).text == "hello"
    assert server.requests == [{"model": "tiny", "messages": HELLO}]
    assert "Authorization" not in server.http[0].headers


async def test_options_and_settings_reach_the_server(server):
    extra = {"reasoning_effort": "low", "temperature": 0.6}
    async with judge_models("openai:org/name:8b", max_tokens=50, extra_body=extra) as models:
        await ask(models, schema=SCHEMA, temperature=0, seed=0, logprobs=True)
    strict = {"name": "reply", "strict": True, "schema": SCHEMA}
    assert server.requests[0] == extra | {
        "model": "org/name:8b",
        "messages": HELLO,
        "max_tokens": 50,
        "seed": 0,
        "logprobs": True,
        "top_logprobs": 5,
        "response_format": {"type": "json_schema", "json_schema": strict},
    }


async def test_the_schema_can_be_kept_from_a_server_that_rejects_it(server):
    async with judge_models(send_schema=False) as models:
        await ask(models, schema=SCHEMA)
    assert "response_format" not in server.requests[0]


async def test_usage_counts_every_try_and_every_token(server, models):
    server.script = [
        failure(500),
        completion("a", tokens=(10, 2)),
        completion("b", "length", (5, 6)),
    ]
    await ask(models)
    await error_of(models)
    assert models.usage() == {"judge": {"requests": 3, "prompt_tokens": 15, "completion_tokens": 8}}


@pytest.mark.parametrize(
    "body",
    [
        {"choices": [{"message": {"content": "a?"}}]},
        {"choices": [{"message": {"content": "a\ud800"}, "logprobs": {"content": None}}]},
        {
            "choices": [{"message": {"content": "a?"}, "logprobs": 3}],
            "usage": {"prompt_tokens": ""},
        },
        {
            "choices": [
                {"message": {"content": [{"type": "thinking"}, {"type": "text", "text": "a?"}]}}
            ]
        },
    ],
)
async def test_a_reply_needs_only_its_text(server, models, body):
    server.script = [web.json_response(body)]
    reply = await ask(models, logprobs=True)
    assert (reply.text, list(reply.tokens), len(server.requests)) == ("a?", [], 1)


async def test_log_probs_include_the_chosen_token_and_no_broken_candidate(server, models):
    others = [{"token": "b", "logprob": -0.5}, {"token": "c", "logprob": None}]
    position = {"token": "a", "logprob": -2, "top_logprobs": others}
    server.script = [completion("a", logprobs={"content": [position]})]
    [token] = (await ask(models, logprobs=True)).tokens
    assert (token.text, token.logprobs) == ("a", {"a": -2, "b": -0.5})


async def test_half_a_surrogate_pair_is_not_sent(server, models):
    await models.get("judge").complete([{"role": "user", "content": "a\ud800"}])
    assert server.requests[0]["messages"][0]["content"] == "a?"


FAULTS = {
    "408": lambda: failure(408),
    "429": lambda: failure(429),
    "500": lambda: failure(500),
    "a proxy's page": lambda: web.Response(status=502, text="<html>\n\x1b[2J" + "x" * 9999),
    "not JSON": lambda: web.Response(body=b"\xff\x00"),
    "nested deeply": lambda: web.Response(text="[" * 100_000),
    "no choices": lambda: web.json_response({"choices": []}),
    "an error as 200": lambda: failure(200),
    "a list": lambda: web.json_response([1]),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
async def test_a_fault_that_may_pass_is_retried_and_then_is_one_short_line(server, fault):
    server.script = [fault() for _ in range(5)]
    async with judge_models(retries=2) as models:
        message = str(await error_of(models))
        assert len(server.requests) == 3
        assert (await ask(models)).text == "hello"
    assert message.startswith("model 'judge': http://127.0.0.1:")
    assert message.endswith("(tried 3 times)") and message.isprintable() and len(message) < 400


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (400, {"message": "bad"}, ModelError),
        (404, {"message": "no such model"}, ModelError),
        (429, {"code": "insufficient_quota"}, ModelError),
        (400, {"code": "context_length_exceeded"}, PromptTooLong),
        (400, {"code": 400, "type": "exceed_context_size_error"}, PromptTooLong),
        (400, {"message": "This model's maximum context length is 16384 tokens."}, PromptTooLong),
        (413, {"message": "The prompt is too long."}, PromptTooLong),
        (413, {}, ModelError),
        (429, {"message": "Request too large for tiny on tokens per min (TPM)"}, ModelError),
        (400, {"code": "content_filter"}, PromptRefused),
        (400, {"code": "invalid_prompt"}, PromptRefused),
    ],
)
async def test_a_fault_that_will_not_pass_is_not_retried(server, models, status, error, kind):
    server.script = [failure(status, **error)]
    assert type(await error_of(models)) is kind
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        ({"content": None, "refusal": "I cannot."}, PromptRefused),
        ({"content": "", "finish_reason": "content_filter"}, PromptRefused),
        ({"content": "{", "finish_reason": "length", "tokens": (9, 49)}, ReplyCutOff),
        ({"content": "{", "finish_reason": "length", "tokens": (9, 50)}, ReplyCutOff),
    ],
)
async def test_a_reply_that_is_not_whole_is_an_error(server, reply, kind):
    server.script = [completion(**reply)]
    async with judge_models(max_tokens=50) as models:
        assert type(await error_of(models)) is kind


@pytest.mark.parametrize(
    ("tokens", "context", "max_tokens", "kind"),
    [
        ((900, 200), 1100, None, PromptTooLong),
        ((900, 200), 1100, 500, PromptTooLong),
        ((900, 200), 9000, None, ReplyCutOff),
        ((900, 200), 9000, 500, ReplyCutOff),
        ((900, 200), 1100, 200, ReplyCutOff),
        ((100, 999), 1099, None, ReplyCutOff),
    ],
)
async def test_a_reply_that_is_cut_off_blames_only_a_prompt_that_filled_the_context(
    server, tokens, context, max_tokens, kind
):
    def answer(request):
        added = len(request["messages"][-1]["content"].split()) - 1
        if tokens[0] + added > context:
            return failure(400, code="context_length_exceeded")
        return completion("{", "length", tokens)

    server.answer = answer
    async with judge_models(max_tokens=max_tokens) as models:
        assert type(await error_of(models)) is kind


async def test_a_dropped_connection_is_retried(server, models):
    def drop(request):
        server.http[-1].transport.abort()
        return agree(request)

    server.script = [drop]
    assert (await ask(models)).text == "hello"
    assert len(server.requests) == 2


async def test_a_server_that_is_down_is_named(server):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        origin = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        async with judge_models(base_url=f"{origin}/v1") as models:
            assert f"{origin} failed: [Errno 111]" in str(await error_of(models))


@pytest.mark.parametrize("chunk", [None, b" "], ids=["silent", "dripping"])
async def test_the_deadline_covers_the_whole_reply(server, chunk):
    server.answer = (lambda request: endless(server, chunk, 0.01)) if chunk else hang
    async with judge_models(timeout=0.2, retries=1) as models:
        assert "gave no reply within 0.2 s (tried 2 times)" in str(await error_of(models))


async def endless(server, chunk, pause):
    response = web.StreamResponse()
    await response.prepare(server.http[-1])
    while True:
        await response.write(chunk)
        await asyncio.sleep(pause)


async def test_an_endless_reply_is_given_up(server, models):
    server.answer = lambda request: endless(server, b" " * (1 << 20), 0)
    assert "sent more than 16 MiB" in str(await error_of(models))


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": " 0.25 "}, 0.25),
        ({"Retry-After": "Sun, 06 Nov 1994 12:01:30 GMT", "Date": NOON}, 90),
        ({"Retry-After": "Sunday, 06-Nov-94 12:00:05 GMT", "Date": NOON}, 5),
        ({"Retry-After": "Sun Nov  6 12:00:05 1994", "Date": NOON}, 5),
        ({"Retry-After": NOON}, 0),
        *(({"Retry-After": junk}, None) for junk in ("", "-1", "nan", "inf", "soon", "²")),
    ],
)
def test_retry_after_in_all_its_forms(headers, seconds):
    assert retry_after(headers) == seconds


def test_backoff_doubles_up_to_a_cap():
    for failures, most in ((1, 1), (2, 2), (4, 8), (101, 30)):
        waits = {backoff(failures) for _ in range(50)}
        assert len(waits) > 1 and most / 2 <= min(waits) and max(waits) <= most


@pytest.mark.parametrize(
    "headers",
    [{"Retry-After": "1"}, {"Retry-After": "Sun, 06 Nov 1994 12:00:01 GMT", "Date": NOON}],
)
async def test_retry_after_is_waited_out(server, models, headers):
    server.script = [failure(429, headers=headers)]
    await ask(models)
    assert server.times[1] - server.times[0] >= 1


async def test_retry_after_holds_other_requests_back(server):
    server.script = [failure(503, headers={"Retry-After": "0.5"})]
    async with judge_models(retries=0) as models:
        await error_of(models)
        await ask(models)
    assert server.times[1] - server.times[0] >= 0.5


async def test_a_wait_of_hours_is_an_error_and_holds_nothing_back(server, models):
    server.script = [failure(429, headers={"Retry-After": "9" * 400})]
    assert f"over {endpoint.MAX_WAIT_SECONDS} s" in str(await error_of(models))
    assert (await ask(models)).text == "hello"


async def test_the_limit_is_reached_but_not_passed(server):
    gate, inside, most = asyncio.Event(), 0, 0

    async def slow(request):
        nonlocal inside, most
        inside += 1
        most = max(most, inside)
        await gate.wait()
        inside -= 1
        return agree(request)

    server.answer = slow
    async with judge_models(concurrency=3) as models:
        replies = asyncio.gather(*(ask(models) for _ in range(20)))
        await until(lambda: inside >= 3)
        await asyncio.sleep(0.2)
        gate.set()
        assert len(await replies) == 20
    assert most == 3


async def test_time_in_the_queue_is_not_part_of_the_deadline(server):
    server.answer = hang
    async with judge_models(concurrency=1, timeout=0.05, retries=0) as models:
        await asyncio.gather(*(error_of(models) for _ in range(4)))
    assert models.usage()["judge"]["requests"] == 4


async def test_a_cancelled_request_frees_its_slot(server):
    server.script = [hang]
    async with judge_models(concurrency=1) as models:
        stuck = asyncio.create_task(ask(models))
        await until(lambda: server.requests)
        stuck.cancel()
        assert (await ask(models)).text == "hello"


def reasoning_model(request):
    if "max_tokens" in request:
        return failure(400, "Unsupported: 'max_tokens'. Use 'max_completion_tokens' instead.")
    if "temperature" in request:
        return failure(400, "Unsupported value: 'temperature' does not support 0 with this model.")
    if "logprobs" in request or "top_logprobs" in request:
        return failure(403, "You are not allowed to request logprobs from this model")
    if '"maxLength": 9' in json.dumps(request):
        return failure(400, "Invalid schema for response_format: 'maxLength' is not permitted.")
    return agree(request)


async def test_what_a_model_rejects_is_learned_once(server):
    server.answer = reasoning_model
    async with judge_models(max_tokens=50) as models:
        for _ in range(2):
            reply = await ask(models, schema=SCHEMA, temperature=0, seed=1, logprobs=True)
    assert json.loads(reply.text) == {"maxLength": "text"}
    assert len(server.requests) == 4 + 2
    assert (server.requests[-1]["max_completion_tokens"], server.requests[-1]["seed"]) == (50, 1)


async def test_an_error_that_only_mentions_a_parameter_teaches_nothing(server, models):
    server.script = [failure(400, "bad input: 'temperature'") for _ in range(2)]
    await error_of(models, temperature=0)
    await ask(models, temperature=0)
    assert ["temperature" in request for request in server.requests] == [True, False, True]


ECHOES = {
    "in a message": lambda said: failure(400, f"bad header {said}"),
    "at the cut": lambda said: failure(500, "x" * 265 + said),
    "in part": lambda said: failure(401, f"Incorrect API key: {said[:-3]}***"),
    "in JSON escapes": lambda said: web.Response(text=json.dumps([said]).replace("/", "\\/")),
    "in a page": lambda said: web.Response(status=403, text=f"<p>{said}</p>"),
    "in a refusal": lambda said: completion(None, refusal=said),
    "in a reply": completion,
}


@pytest.mark.parametrize("echo", ECHOES.values(), ids=ECHOES)
async def test_a_key_that_the_server_echoes_is_hidden(server, monkeypatch, caplog, echo):
    caplog.set_level("DEBUG")
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    server.answer = lambda request: echo(server.http[-1].headers["Authorization"])
    async with judge_models(retries=0) as models:
        try:
            told = repr(await ask(models))
        except ModelError as error:
            told = "".join(traceback.format_exception(error))
    assert server.http[0].headers["Authorization"] == f"Bearer {KEY}"
    assert "sk-local" not in told + caplog.text


async def test_credentials_in_the_url_are_used_and_hidden(server, monkeypatch):
    url = server.url.replace("//", "//me:pass%40word@") + "/?token=query-secret"
    monkeypatch.setenv("OPENAI_BASE_URL", url)
    login = base64.b64encode(b"me:pass@word").decode()
    server.script = [failure(400, f"{login} pass@word ?token=query-secret")]
    async with judge_models() as models:
        message = str(await error_of(models))
    assert server.http[0].headers["Authorization"] == f"Basic {login}"
    assert server.http[0].query == {"token": "query-secret"}
    assert message.endswith(f"{server.url[:-3]} answered 400: [hidden] [hidden] ?token=[hidden]")


@pytest.mark.parametrize(("variable", "sent"), [(None, None), ("OWN_KEY", "Bearer its-own")])
async def test_a_base_url_gets_only_the_key_that_is_named(server, monkeypatch, variable, sent):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OWN_KEY", "its-own")
    async with serving() as own, judge_models(base_url=own.url, api_key_env=variable) as models:
        await ask(models)
    assert own.http[0].headers.get("Authorization") == sent and not server.requests


async def test_a_redirect_is_not_followed(server, models):
    async with serving() as other:
        server.script = [failure(307, headers={"Location": f"{other.url}/chat/completions"})]
        assert "answered 307" in str(await error_of(models))
    assert not other.requests


async def test_a_proxy_in_the_environment_is_used(server, monkeypatch):
    async with serving() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        async with judge_models() as models:
            await ask(models)
    assert str(proxy.http[0].url) == f"{server.url}/chat/completions" and not server.requests
