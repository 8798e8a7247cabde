"""Engines that are older than the stand-in, or have less than it has."""

import asyncio

import pytest

from engines.rig import versions
from engines.standin import edited, status
from support import until

pytestmark = pytest.mark.heavy


def named_tokens(reply):
    [choice] = reply["choices"]
    del choice["weight_versions"]
    for position in choice["logprobs"]["content"]:
        name = f"token_id:{position['token_id']}"
        # Some releases give each alternative the name of the sampled token.
        for entry in (position, *position["top_logprobs"]):
            del entry["token_id"]
            entry["token"] = name


async def test_a_vllm_that_names_tokens_as_openai_does_can_be_trained(rig):
    engine = await rig.engine()
    engine.faults["generate"].extend([edited(named_tokens)] * 99)
    await rig.train(engine, temperature=0.7)
    assert rig.gaps(await rig.roll_out()).max() < 1e-4


async def test_an_sglang_with_its_earlier_paths_can_be_trained(rig):
    engine = await rig.engine("sglang", info_prefix="get_")
    await rig.train(engine)
    await rig.step()
    assert rig.gaps(await rig.roll_out()).max() < 1e-4


async def test_an_evaluation_at_temperature_1_needs_no_alternatives(rig):
    engine = await rig.engine("sglang")
    plain = edited(lambda reply: reply["meta_info"].pop("output_top_logprobs", None))
    engine.faults["generate"].extend([plain] * 99)
    await rig.evaluate(engine)
    assert versions(await rig.roll_out()) == [0] * 4


@pytest.mark.parametrize("health", [status(404), status(200, "OK")], ids=["absent", "text"])
async def test_any_health_page_or_none_leaves_a_long_turn_alone(rig, monkeypatch, health):
    monkeypatch.setattr("envfarm_trainer.remote.member._PINGS_PER_TIMEOUT", 3000)
    engine = await rig.engine()
    await rig.evaluate(engine)
    engine.prompts.clear()
    engine.hold_after = 1
    rolling = asyncio.create_task(rig.roll_out())
    await until(lambda: engine.holding)
    engine.faults["/health"].extend([health] * 2)
    await until(lambda: not engine.faults["/health"])
    engine.hold_after = None
    await rolling
    assert len(engine.prompts) == 1
