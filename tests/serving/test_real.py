"""A real model, on the embedded sampler and on a real vLLM."""

import json

import pytest
import torch
from huggingface_hub import snapshot_download

from engines.real_vllm import vllm_server
from envfarm.policy.learning import Feed
from serving.rig import LEGACY, Versions, reaches, refused, say, served, steady_load, versions_in
from trainer.tiny import save_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), LEGACY]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The weather in a city.", "parameters": CITY}


def user(text):
    return [{"role": "user", "content": text}]


async def test_smollm2_answers_streams_and_calls():
    smol = snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    async with served(f"hf:{smol}") as client:
        create = client.chat.completions.create
        options = {"model": "", "temperature": 0, "max_tokens": 32}
        answer = await create(messages=user("What is the capital of France?"), **options)
        assert "Paris" in answer.choices[0].message.content
        assert answer.choices[0].finish_reason == "stop"

        repeated = {
            "model": "",
            "temperature": 0,
            "prompt": " 猫🙂" * 5,
            "max_tokens": 10,
        }
        stream = await client.completions.create(stream=True, **repeated)
        assert "".join([chunk.choices[0].text async for chunk in stream]).startswith(" 猫🙂")

        options |= {"tools": [{"type": "function", "function": WEATHER}]}
        history = user("What is the weather in Oslo?")
        said = (await create(messages=history, tool_choice="required", **options)).choices[0]
        [call] = said.message.tool_calls
        assert call.function.name == "weather" and json.loads(call.function.arguments)["city"]
        history += [said.message, {"role": "tool", "tool_call_id": call.id, "content": "snow"}]
        assert (await create(messages=history, **options)).usage.completion_tokens


async def test_vllm_takes_twenty_swaps_under_load(tmp_path):
    shape = {"hidden_size": 128, "intermediate_size": 128, "max_position_embeddings": 2048}
    dense = save_model(
        tmp_path / "dense", "llama", initializer_range=0.1, tie_word_embeddings=True, **shape
    )
    versions = Versions(dense, tmp_path / "store", Feed("float32", for_engines=True), size=0.03)
    sampling = {"engine": {"canary_tokens": 32}}
    async with (
        vllm_server(dense, tmp_path / "log") as url,
        served(f"vllm:{url}", tmp_path / "store", sampling) as client,
    ):
        for odd in ({"temperature": 0}, {"temperature": 2, "top_p": 1e-9}, {"top_p": 0}):
            options = {"model": "", "prompt": "def", "seed": 1, "logprobs": 0} | odd
            whole = await client.completions.create(**options)
            stream = await client.completions.create(**options, stream=True)
            assert "".join([c.choices[0].text async for c in stream]) == whole.choices[0].text
        assert (await client.completions.create(model="", prompt=[50] * 2047)).usage
        with refused(match="logprobs"):
            await client.completions.create(model="", prompt="def", logprobs=1)
        async with steady_load(client, streams=4, tokens=32) as said:
            for version in range(1, 21):
                if version == 11:  # From here on, as a run on the embedded sampler writes them.
                    versions.feed = Feed("float32")
                    versions.restart()
                await versions.publish(version)
                await reaches(client, weight_version=version)
                said.append(await say(client, tokens=2))
    later = [each for each in said if each[1] and 0 not in versions_in(each)]
    right, wrong = (torch.cat([versions.gaps(each, shift) for each in later]) for shift in (0, -1))
    across = sum(len(versions_in(each)) > 1 for each in said)
    print(f"{len(said)} streams, {across} across a swap; gaps {right.mean()}, {wrong.mean()}")
    assert versions_in(*said) >= set(range(1, 21)) and across >= 10
    assert right.mean() < 0.05 < 0.2 < wrong.mean() and right.max() < 0.5
