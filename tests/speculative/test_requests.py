"""A prediction's way from a client or from `apply` to the sampler, and to a server."""

import asyncio
import json
import tomllib

import pytest

from apply.samples import AMBIGUOUS, LOGGED, SHOP
from envfarm.config import ModelConfig, Sampling
from envfarm.config.serve import ServeConfig
from envfarm.harness.apply.assisted import merge_with
from envfarm.policy.chat import Completion
from envfarm.policy.models import Models
from envfarm.policy.responder import ChatRequest, Decoding, Refusal
from envfarm.serving.bodies import TextBody
from judge.mock_server import completion, failure, serving
from serving.conftest import no_key  # noqa: F401
from serving.rig import HI, served
from support import ROOT
from test_docs import BLOCK


def content(text):
    return {"type": "content", "content": text}


def decodings(**fields):
    body = TextBody.parse(json.dumps({"prompt": "a"} | fields).encode())
    return [request.decoding for request in body.requests()]


def test_a_prediction_is_text_or_parts():
    for sent in ("a", [{"type": "text", "text": "a"}]):
        assert [each.prediction for each in decodings(prediction=content(sent), n=2)] == ["a", "a"]


@pytest.mark.parametrize(
    "fields",
    [
        {"prediction": "a"},
        {"prediction": content(3)},
        {"prediction": {"type": "file", "content": "a"}},
        {"prediction": content("a" * 125_001), "n": 2, "prompt": ["a", "b"]},
        {"prediction": content("\N{NAZAR AMULET}" * 125_001)},
    ],
)
def test_a_bad_prediction_is_refused_by_name(fields):
    with pytest.raises(Refusal, match=r"^prediction"):
        decodings(**fields)


@pytest.mark.parametrize(
    ("asks", "sent"), [(False, [None] * 2), (True, [content(SHOP), None, None])]
)
async def test_apply_sends_the_file_only_if_asked_and_until_it_is_rejected(asks, sent):
    async with serving() as server:
        server.script = [failure(400, "Unsupported parameter: 'prediction'")] * asks
        server.script += [completion(LOGGED), completion(LOGGED)]
        config = ModelConfig(spec="openai:tiny", base_url=server.url, send_prediction=asks)
        async with Models({"apply": config}) as models:
            for _ in range(2):
                await merge_with(models.get("apply"), "shop.py", SHOP.encode(), AMBIGUOUS)
    assert [request.get("prediction") for request in server.requests] == sent


async def test_a_plugins_model_need_not_take_a_prediction():
    async def complete(messages, *, temperature):
        return Completion(LOGGED)

    models = Models({"apply": ModelConfig(spec="openai:tiny", base_url="http://127.0.0.1/v1")})
    models._providers["apply"].complete = complete
    merged = await merge_with(models.get("apply"), "shop.py", SHOP.encode(), AMBIGUOUS)
    assert merged.data == LOGGED.encode()


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    """It says only letters and then stops, so its answers encode to the tokens that it sampled."""

    from envfarm_trainer import models
    from trainer.tiny import make_model, tokenizer

    model, folder = make_model(max_position_embeddings=2000), tmp_path_factory.mktemp("letters")
    model.requires_grad_(False).model.embed_tokens.weight[:, 0] = 30
    model.lm_head.weight.mul_(10)[:, 0] = -5
    model.lm_head.weight[tokenizer().encode("ABCDEFGHIJKLMNOPQRSTUVWXYZ"), 0] = 5
    model.lm_head.weight[tokenizer().eos_token_id, 0] = 5
    models.save(model, tokenizer(), folder)
    return str(folder)


@pytest.fixture
def steps(monkeypatch):
    from envfarm_trainer.engine import Engine

    taken, step = [], Engine.step
    monkeypatch.setattr(Engine, "step", lambda *given: taken.append(step(*given)))
    return taken


@pytest.mark.heavy
async def test_a_served_answer_is_the_same_whole_streamed_or_cut_by_a_stop(speller, steps):
    async def ask(**options):
        steps.clear()
        asked = {"model": "", "messages": HI, "seed": 1, "max_tokens": 60, "logprobs": True}
        return await client.chat.completions.create(**asked | options)

    def seen(answer):
        [choice] = answer.choices
        ids = [token.token_id for token in choice.logprobs.content]
        return choice.message.content, choice.finish_reason, ids, answer.usage

    async with served(f"hf:{speller}") as client:
        text = (await ask()).choices[0].message.content
        for options in ({}, {"max_tokens": 20}, {"stop": text[-8:-4]}):
            plain, plain_steps = await ask(**options), len(steps)
            assert seen(await ask(**options, prediction=content(text))) == seen(plain)
            assert len(steps) < plain_steps / 2
            stream = await ask(**options, prediction=content(text), stream=True)
            deltas = [chunk.choices[0].delta.content or "" async for chunk in stream]
            assert "".join(deltas) == seen(plain)[0]


@pytest.mark.heavy
async def test_an_agents_recording_ends_at_its_stop_string_and_goes_on_from_there(speller):
    from envfarm_trainer.policy import HfPolicy

    async def record(stop=(), prediction=""):
        thread = policy.thread(1000)
        for _ in range(2):
            decoding = Decoding(40, stop=stop, seed=1, prediction=prediction)
            (draft := await thread.answer(ChatRequest(HI, [], decoding))).keep()
            texts.append(draft.response.reply.text)
        return thread.segments()[0]

    policy, texts = HfPolicy(speller, Sampling(threads=1)), []
    await policy.open()
    try:
        await record()
        stop = (texts[0][8:12],)
        plain, guessed = await record(stop), await record(stop, texts[0])
    finally:
        await policy.close()
    assert guessed.logprobs == pytest.approx(plain.logprobs, abs=1e-4)
    assert guessed.model_copy(update={"logprobs": plain.logprobs}) == plain


@pytest.mark.heavy
@pytest.mark.parametrize("schema", [None, {"type": "string", "minLength": 30, "maxLength": 40}])
async def test_an_hf_model_gives_the_same_reply_in_fewer_passes(speller, steps, schema):
    async with Models({"apply": ModelConfig(spec=f"hf:{speller}", threads=1)}) as models:
        plain = await models.get("apply").complete(HI, schema=schema, seed=1)
        plain_steps, text = len(steps), plain.text + "\ud800"
        assert (
            await models.get("apply").complete(HI, schema=schema, seed=1, prediction=text) == plain
        )
    assert len(steps) - plain_steps < plain_steps / 2


@pytest.mark.heavy
def test_tokens_that_the_model_lacks_are_never_guessed():
    from envfarm_trainer.decoding.prediction import Prediction
    from trainer.tiny import tokenizer

    said = tokenizer().encode("ABC")
    prediction = Prediction.of("ABC return D", [1, 2], tokenizer(), vocabulary=256)
    assert max(tokenizer().encode("ABC return D")) >= 256 > max(guess := prediction.guess(said, 99))
    assert guess[-2:] == [1, 2]


@pytest.mark.heavy
async def test_the_manuals_examples_work(speller, capsys):
    blocks = BLOCK.findall((ROOT / "docs/speculative.md").read_text())
    examples = {title: body for _, title, body in blocks}
    ServeConfig.model_validate(tomllib.loads(examples["draft.toml"]))
    async with served(f"hf:{speller}", sampling={"draft": speller, "turn_tokens": 9}) as client:
        code = examples["rewrite.py"].replace("http://127.0.0.1:8000/v1", str(client.base_url))
        await asyncio.to_thread(exec, code, names := {})
        names["client"].close()
    assert capsys.readouterr().out.strip().isalpha()
