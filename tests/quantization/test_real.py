"""Real models, and a real vLLM as far as its CPU kernels go."""

import json
import re
from pathlib import Path

import aiohttp
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from engines.real_vllm import run_with_vllm, vllm_server
from envfarm_trainer import models
from envfarm_trainer.quantization import quantize
from quantization.samples import CASES, TEXT, decode, error, quantized, saved, small_model
from support import envfarm

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CPU = torch.device("cpu")
RENAMED = {
    "routed_experts.w13_weight": "gate_up_proj",
    "routed_experts.w2_weight": "down_proj",
}


@pytest.mark.parametrize(
    ("name", "form", "size", "kl"),
    [(SMOL, "fp8", 0.61, 0.05), (SMOL, "nvfp4", 0.44, 0.25), (GRANITE, "fp8", 0.53, 0.1)],
)
def test_plain_transformers_still_answers(tmp_path, name, form, size, kl):
    result = envfarm("weights", "quantize", name, "--format", form, "-o", tmp_path / "o", "--json")
    print(result.stderr)
    report = json.loads(result.stdout)
    assert report["bytes"] < size * report["original_bytes"] and 0 < report["kl"] < kl
    tokenizer = AutoTokenizer.from_pretrained(report["out"])
    inputs = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(report["out"])
    assert "Paris" in tokenizer.decode(model.generate(**inputs, max_new_tokens=10)[0])


async def test_vllm_serves_a_dense_model_in_fp8(tmp_path):
    quantize(SMOL, "fp8", out := tmp_path / "out")
    ids = models.load_tokenizer(SMOL).encode(TEXT * 4)
    body = {"prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
    async with (
        vllm_server(out, tmp_path / "log") as url,
        aiohttp.request("POST", f"{url}/v1/completions", json=body) as response,
    ):
        scored = (await response.json())["choices"][0]["prompt_logprobs"][1:]
    theirs = torch.tensor(
        [each[str(id)]["logprob"] for id, each in zip(ids[1:], scored, strict=True)]
    )
    logits = models.load_model(str(out), CPU)(torch.tensor([ids])).logits[0]
    ours = logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]
    print(gap := (ours - theirs).abs().mean().item(), "mean gap between log-probs")
    assert gap < 0.1


def test_vllm_reads_the_weights_that_transformers_does(tmp_path):
    folders = [tmp_path / f"{family}-{scheme}" for family, scheme in CASES]
    for (family, scheme), folder in zip(CASES, folders, strict=True):
        quantized(saved(small_model(family), tmp_path / family), scheme, folder)
    # The first sets up the process groups, so it must have experts.
    run_with_vllm(Path(__file__).with_name("in_vllm.py"), *reversed(folders))
    for (family, scheme), folder in zip(CASES, folders, strict=True):
        theirs, model = torch.load(f"{folder}.pt"), models.load_model(str(folder), CPU)
        ours = {as_mlp(name): each for name, each in model.named_parameters()}
        for name, tensor in theirs.items():
            if name.endswith("input_global_scale") and scheme == "NVFP4":
                assert (tensor > 0).all(), name
            if name.endswith(("_scale", "_zero_point")):
                continue
            name = name.removesuffix("_packed")
            weight = decode(theirs, name) if f"{name}_scale" in theirs else tensor
            expected = torch.cat([ours.pop(part) for part in parts_of(as_mlp(name))])
            unpadded = weight[: len(expected)].float()
            assert torch.allclose(unpadded, expected, rtol=0.02, atol=0), (family, name)
        assert not ours

    inputs, theirs = torch.load(tmp_path / "qwen3_moe-NVFP4.qkv")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "qwen3_moe-NVFP4")
    plain(torch.tensor([[0]]))
    layers = (getattr(plain.model.layers[0].self_attn.float(), f"{each}_proj") for each in "qkv")
    assert error(theirs, torch.cat([layer(inputs) for layer in layers], -1)) < 0.01


def as_mlp(name):
    return name.replace("block_sparse_moe", "mlp").replace(".router.", ".gate.")


def parts_of(name):
    """The parameters in transformers that make up one of vLLM's."""
    if "experts.w" in name:
        return [re.sub(r"routed_experts\..*", lambda found: RENAMED[found[0]], name)]
    for fused, parts in {"qkv_": ["q_", "k_", "v_"], "gate_up_": ["gate_", "up_"]}.items():
        if fused in name:
            return [name.replace(fused, part) for part in parts]
    return [name]
