"""The official client against the embedded sampler, on a random model that writes any bytes."""

import asyncio
import json
from random import Random

import pytest
import torch

from envfarm_trainer import models
from envfarm_trainer.decoding.scheduler import Scheduler
from serving.rig import HI, LEGACY, reaches, refused, served
from trainer.tiny import CONTEXT, tokenizer

pytestmark = [pytest.mark.heavy, LEGACY]

CHOICE = {"enum": ["é", "b"]}
SHAPE = {"type": "object", "properties": {"x": {"$ref": "#/$defs/x"}}, "$defs": {"x": CHOICE}}
SHAPE |= {"required": ["x"], "additionalProperties": False}
PICK = {"type": "function", "function": {"name": "pick", "parameters": SHAPE, "strict": True}}
WAIT = {"type": "function", "function": {"name": "wait"}}


@pytest.fixture(scope="module")
async def client(tiny):
    async with served(f"hf:{tiny}") as client:
        yield client


def chat(client, messages=HI, **options):
    return client.chat.completions.create(model="any", messages=messages, **options)


async def test_it_lists_its_model(client, tiny):
    assert [model.id async for model in client.models.list()] == [tiny]
    assert (await client.models.retrieve(tiny)).id == tiny


async def test_deltas_add_up_to_the_whole_answer(client):
    random, ids, finishes = Random(0), set(), set()
    for seed in range(12):
        options = {"model": "", "messages": HI, "seed": seed, "max_tokens": 16, "logprobs": True}
        options |= {"temperature": random.choice([0.7, 2]), "top_p": random.choice([0.9, 1])}
        text = (await client.chat.completions.create(**options)).choices[0].message.content
        if seed % 2 and len(text) > 8:
            options["stop"] = [text[5:8], text[2:4] + "never"]
        whole = await client.chat.completions.create(**options)
        usage = {"include_usage": True}
        async with client.chat.completions.stream(**options, stream_options=usage) as stream:
            async for _ in stream:
                pass
        ours, [theirs] = stream.current_completion_snapshot, whole.choices
        assert ours.choices[0].message.content == theirs.message.content
        assert (ours.usage, ours.choices[0].finish_reason) == (whole.usage, theirs.finish_reason)
        tokens = [token.token_id for token in theirs.logprobs.content]
        assert [token.token_id for token in ours.choices[0].logprobs.content] == tokens
        if "stop" in options:
            assert theirs.message.content == text.partition(text[5:8])[0].strip()
        else:
            assert text == tokenizer().decode(tokens).strip()
        assert ours.system_fingerprint == whole.system_fingerprint == "weights-0"
        ids |= {whole.id, ours.id}
        finishes.add(theirs.finish_reason)
    assert len(ids) == 24 and finishes == {"stop", "length"}


async def test_each_request_in_a_batch_is_sampled_by_its_own_settings(client, tiny):
    model, prompt = models.load_model(tiny, torch.device("cpu")), [50, 51, 52]
    logits = model(torch.tensor([prompt])).logits[0, -1].detach()

    async def first(**options):
        fixed = {"model": "", "prompt": prompt, "max_tokens": 1, "n": 24, "seed": 1, "logprobs": 3}
        answer = await client.completions.create(**fixed, **options)
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (3, 24)
        return [choice.logprobs for choice in answer.choices if choice.logprobs]

    chances, best = logits.softmax(-1).topk(3)
    greedy, warm, narrow = await asyncio.gather(
        first(temperature=0), first(temperature=0.5), first(top_p=float(chances[:2].sum()) + 1e-4)
    )
    assert {each.token_ids[0] for each in greedy} == {int(best[0])}
    assert {each.token_ids[0] for each in narrow} == set(best.tolist())
    assert len({each.token_ids[0] for each in warm}) > 3
    expected = (logits / 0.5).log_softmax(-1).tolist()
    for each in warm:
        assert each.token_logprobs[0] == pytest.approx(expected[each.token_ids[0]], abs=1e-4)
        assert max(each.top_logprobs[0].values()) == pytest.approx(max(expected), abs=1e-4)


async def test_a_prompt_is_text_or_ids_or_several(client):
    texts, options = ["def add(", "hello"], {"model": "", "seed": 3}
    both = await client.completions.create(prompt=texts, **options)
    for text, choice in zip(texts, both.choices, strict=True):
        ids = tokenizer().encode(text)
        stream = await client.completions.create(prompt=ids, stream=True, **options)
        assert "".join([chunk.choices[0].text async for chunk in stream]) == choice.text != ""
    for bad in ([len(tokenizer())], [-1], [], [1.5]):
        with refused(match="prompt"):
            await client.completions.create(prompt=bad, **options)


async def test_a_full_context_ends_an_answer_and_refuses_a_prompt(client):
    last = await client.completions.create(model="", prompt=[50] * (CONTEXT - 1), seed=0)
    assert (last.usage.total_tokens, last.choices[0].finish_reason) == (CONTEXT, "length")
    for asking in (
        client.completions.create(model="", prompt=[50] * CONTEXT),
        chat(client, [{"role": "user", "content": "x" * CONTEXT}], stream=True),
    ):
        with refused() as caught:
            await asking
        assert caught.value.code == "context_length_exceeded"


async def test_a_schema_and_a_required_call_are_kept(client):
    shape = {"type": "json_schema", "json_schema": {"name": "x", "schema": SHAPE}}
    answer = await chat(client, response_format=shape, n=2)
    assert all(json.loads(c.message.content)["x"] in CHOICE["enum"] for c in answer.choices)
    answer = await chat(client, tools=[WAIT], tool_choice="required")
    [call] = answer.choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("wait", "{}")
    named = {"type": "function", "function": {"name": "pick"}}
    stream = await chat(client, tools=[PICK], tool_choice=named, stream=True)
    *before, said, last = [chunk.choices[0] async for chunk in stream]
    assert not any(choice.delta.content for choice in before) and last.finish_reason == "tool_calls"
    assert json.loads(said.delta.tool_calls[0].function.arguments)["x"] in CHOICE["enum"]
    shape["json_schema"]["schema"] = {"type": "nonsense"}
    with refused(match="response_format"):
        await chat(client, response_format=shape)


async def test_a_strict_tool_is_taken_though_no_call_is_required(client):
    """The client's `parse` takes no other kind."""
    assert (await chat(client, tools=[PICK], max_tokens=1)).usage.completion_tokens == 1


async def test_a_next_turn_reads_only_what_is_new(client, monkeypatch):
    messages = [{"role": "developer", "content": "y" * 200}, *HI]
    first = await chat(client, messages, max_tokens=2, seed=0)
    for other in range(9):  # More than the sampler keeps opening prompts for.
        await chat(client, [{"role": "user", "content": str(other) * 20}], max_tokens=1)
    fed, feed = [], Scheduler._feed
    monkeypatch.setattr(Scheduler, "_feed", lambda *args: fed.extend(args[-1]) or feed(*args))
    second = await chat(client, [*messages, first.choices[0].message, *HI], max_tokens=1)
    assert len(fed) < second.usage.prompt_tokens - first.usage.prompt_tokens + 16 < 100


async def test_a_client_that_leaves_is_sampled_no_more(client, monkeypatch):
    turns, plan = set(), Scheduler.plan
    monkeypatch.setattr(Scheduler, "plan", lambda *args: turns.update(args[1]) or plan(*args))
    stream = await chat(client, temperature=0, stream=True)
    await stream.close()
    await reaches(client, requests=0)
    await chat(client, max_tokens=4, temperature=0)
    assert sorted(turn.done for turn in turns) == [False, True]
