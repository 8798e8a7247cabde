"""Real samplers, and engines with their canary, in pools without Ray."""

import asyncio
import os
from dataclasses import replace

import pytest

from cluster.pooling import Pooled, hurry, prompt
from engines.rig import LocalTrainer
from engines.standin import StandIn
from envfarm.config import Sampling
from envfarm.errors import InputError, PolicyError
from envfarm.policy.hub import model_folder
from envfarm.policy.loading import load_policy
from recording.chats import OPENING, answered, ask, record
from support import until
from trainer.tiny import group, save_model

pytestmark = pytest.mark.heavy

SAMPLING = {"turn_tokens": 4, "threads": 1, "engine": {"canary_tokens": 8, "outage_seconds": 0}}
TRAIN = {"learning_rate": 0.1, "max_mismatch_kl": 1e9, "threads": 1}


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", max_position_embeddings=4000)


@pytest.fixture
async def rig(monkeypatch):
    hurry(monkeypatch)
    monkeypatch.setattr("envfarm_trainer.remote.member.backoff", lambda _: 0.01)
    monkeypatch.setattr("envfarm_trainer.remote.model._CANARY_REQUESTS", ("Sort it.", "Why so?"))
    async with Pooled() as rig:
        yield rig


async def play(policy):
    """A conversation with a summary, and an agent program with two threads."""
    conversation = policy.converse(replace(prompt(), summary_request="Sum up.", summary_tokens=4))
    said = [await conversation.reply([]), await conversation.summarise()]
    conversation.restart("Go on.")
    said.append(await conversation.reply([]))
    recording = record(policy)
    first = await ask(recording, tools=[])
    await ask(recording, [*OPENING, *answered(first, "More.")], tools=[])
    await ask(recording, OPENING[1:], tools=[])
    recording.close()
    if hasattr(policy, "collect"):
        await policy.collect()
    tokens = recording._tokens
    return said, conversation.segments(), recording.turns, recording.segments(), tokens


async def test_tokens_logprobs_and_routes_are_those_of_the_sampler_itself(rig, moe):
    await rig.start(f"hf:{moe}", pools=["far"], sampling=SAMPLING)
    await rig.policy.responder()
    async with rig.using("far") as policy:
        there = await play(policy.visit())
    here = load_policy(f"hf:{moe}", Sampling(**SAMPLING))
    rig.push_async_callback(here.close)
    await here.open()
    assert there == await play(here)
    assert len(there[1]) == len(there[3]) == 2 and all(each.routes for each in there[1] + there[3])


async def train_on_engines(rig, moe, store, **far):
    engines = [await StandIn(moe).start(), await StandIn(moe, "sglang", **far).start()]
    for engine in engines:
        rig.push_async_callback(engine.stop)
    specs = [f"{engine.dialect}:{engine.url}" for engine in engines]
    pools = [{"name": "near"}, {"name": "far", "policy": specs[1]}]

    def trainer(setup):
        setup = replace(setup, model=moe, store=str(store))
        return LocalTrainer(setup), setup

    sampling = SAMPLING | {"engine": SAMPLING["engine"] | {"model": moe}}
    await rig.start(specs[0], pools, trainer, sampling=sampling, train=TRAIN)
    await until(lambda: rig.versions == {"near": 0, "far": 0})
    return engines


async def step(rig, version):
    await rig.trainer.step([group([1.0, 0.0])])
    return await rig.learner.swap(version)


async def lag_by_one_version(rig, far):
    """Its canary for version 1 comes only when the trainer is at 2, and it gets no further."""
    far.thawed.clear()
    assert (await step(rig, 1))["engines"] == 2
    await step(rig, 2)
    assert rig.versions == {"near": 2, "far": 0}
    rig.copy("far").load_weights = lambda *_: asyncio.Future()
    far.thawed.set()


async def test_engines_that_lag_pass_their_canary_without_the_trainer(rig, moe, tmp_path):
    _, far = await train_on_engines(rig, moe, tmp_path)
    await lag_by_one_version(rig, far)
    await until(lambda: rig.versions["far"] == 1)
    assert 0 < rig.policy.metrics()["canary_gap"] < 1e-4
    assert await rig.sample(version=1, groups=4) == {1, 2}
    assert {"checkpoints-near", "checkpoints-far"} < set(os.listdir(tmp_path))


@pytest.mark.slow
async def test_engines_that_lag_fail_their_canary_without_the_trainer(rig, moe, tmp_path):
    _, far = await train_on_engines(rig, moe, tmp_path)
    far.on_reload = "garble"
    await lag_by_one_version(rig, far)
    with pytest.raises(PolicyError, match=r"far: .*failed the canary after loading version 1"):
        await rig.sample(version=3)


@pytest.mark.slow
async def test_a_pool_whose_engine_restarts_blames_no_episode(rig, moe, tmp_path):
    _, far = await train_on_engines(rig, moe, tmp_path)
    await step(rig, 1)
    await until(lambda: rig.versions["far"] == 1)
    await far.stop()
    assert await rig.sample(version=1, groups=4) == {1} and "far" in rig.host.given
    await until(lambda: rig.versions["far"] is None)
    await step(rig, 2)
    await far.start()
    await until(lambda: rig.versions["far"] == 2)
    assert await rig.sample(version=2, groups=4) == {2}
    assert any(name.startswith("far#") for name in rig.host.given)


@pytest.mark.slow
async def test_a_pool_gets_a_hub_model_as_files(rig):
    await rig.start("hf:HuggingFaceTB/SmolLM2-135M-Instruct", ["far"], sampling=SAMPLING)
    assert await rig.sample() == {0}
    files = os.listdir(rig.copy("far").model)
    assert "model.safetensors" in files and "onnx" not in files
    with pytest.raises(InputError, match="cannot load model not a name"):
        model_folder("not a name")
