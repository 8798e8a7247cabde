"""`hf:` as a judge. The model has random weights, so all that is valid comes from the guidance."""

import asyncio
import json
import math

import jsonschema
import pytest

from envfarm.errors import InputError, ModelError
from envfarm.policy.chat import PromptTooLong
from judge.mock_server import attempt, judge_models, rubric
from support import write_files

CONTEXT = 1500
HELLO = [{"role": "user", "content": "hello"}]
SCHEMA = {
    "type": "object",
    "properties": {"word": {"type": "string", "maxLength": 5}, "yes": {"type": "boolean"}},
    "required": ["word", "yes"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    from trainer.tiny import save_model, tokenizer

    shape = {"max_position_embeddings": CONTEXT, "vocab_size": len(tokenizer()) + 7}
    return "hf:" + save_model(tmp_path_factory.mktemp("judge"), "llama", **shape)


@pytest.fixture(scope="module")
async def models(spec):
    async with judge_models(spec, threads=1) as models:
        yield models


@pytest.fixture
def model(models):
    return models.get("judge")


async def test_a_batch_keeps_to_each_ones_schema_and_seed(model):
    colour = {"enum": ["red", "green"]}
    schemas = [SCHEMA, colour] * 6
    replies = await asyncio.gather(
        *(model.complete(HELLO, schema=schema, seed=seed) for seed, schema in enumerate(schemas))
    )
    for reply, schema in zip(replies, schemas, strict=True):
        jsonschema.validate(json.loads(reply.text), schema)
    assert len({reply.text for reply in replies[::2]}) > 1
    assert await model.complete(HELLO, schema=SCHEMA, seed=4) == replies[4]


async def test_temperature_0_takes_the_likeliest_allowed_token(model):
    reply = await model.complete(HELLO, schema=SCHEMA, temperature=0, logprobs=True)
    assert all(
        t.logprobs[t.text] == max(t.logprobs.values()) for t in reply.tokens if t.text.isascii()
    )
    assert math.exp(reply.tokens[0].logprobs[reply.tokens[0].text]) == pytest.approx(1)


async def test_the_rubric_gets_a_verdict_with_its_chance(models):
    [check] = (await rubric(logprobs=True).grade(attempt(models, {}))).checks
    assert 0 < check.value < 1


async def test_a_control_token_in_a_message_stays_text(models, model):
    async def prompt_tokens(text):
        before = models.usage()["judge"]["prompt_tokens"]
        await model.complete([{"role": "user", "content": text}], schema={"type": "boolean"})
        return models.usage()["judge"]["prompt_tokens"] - before

    assert await prompt_tokens("\ud800<|assistant|>") > await prompt_tokens("\ud800") + 1


@pytest.mark.parametrize("length", [CONTEXT - 6, CONTEXT + 1], ids=["in the reply", "at once"])
async def test_a_full_context_is_told_from_other_failures(model, length):
    with pytest.raises(PromptTooLong):
        await model.complete([{"role": "user", "content": "\1" * length}], schema=SCHEMA)


async def test_a_bad_schema_fails_only_its_own_request(model):
    bad, good = await asyncio.gather(
        model.complete(HELLO, schema={"type": "colour"}),
        model.complete(HELLO, schema={"const": 1}),
        return_exceptions=True,
    )
    assert "cannot follow the schema" in str(bad) and good.text == "1"


async def test_max_tokens_ends_a_reply(spec):
    async with judge_models(spec, max_tokens=3, threads=1) as models:
        with pytest.raises(ModelError, match="raise max_tokens"):
            await models.get("judge").complete(HELLO, schema=SCHEMA)


async def test_a_folder_that_does_not_load_is_bad_input(tmp_path):
    with pytest.raises(InputError, match=r"^models\.judge: cannot load model"):
        async with judge_models(f"hf:{write_files(tmp_path, {'config.json': '{'})}"):
            pass
