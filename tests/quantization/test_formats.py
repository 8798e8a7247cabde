import json
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from envfarm_trainer import models
from envfarm_trainer.quantization import passes
from envfarm_trainer.quantization.plan import make_plan
from quantization.samples import (
    CALIBRATION,
    CASES,
    TEXT,
    decode,
    error,
    quantized,
    saved,
    small_model,
    tensors_in,
)
from support import ROOT
from trainer.tiny import tokenizer

pytestmark = pytest.mark.heavy
each_case = pytest.mark.parametrize(("family", "scheme"), CASES)

CPU = torch.device("cpu")
KEPT = ("norm", "embed_tokens", "lm_head", "bias", ".gate.", ".router.", "shared_expert_gate")
GRANITE = {
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(family, scheme):
        folder = tmp_path_factory.mktemp(family)
        original, out = saved(small_model(family), folder / "original"), folder / "out"
        return SimpleNamespace(original=original, out=out, report=quantized(original, scheme, out))

    return make


def logprobs(model, text=TEXT):
    return model(torch.tensor([tokenizer().encode(text)])).logits[0].double().log_softmax(-1)


def kl(original, other):
    return torch.kl_div(other, original, log_target=True).sum(-1).mean().item()


@each_case
def test_matrices_are_rounded_and_all_else_is_kept_bit_for_bit(made, family, scheme):
    case = made(family, scheme)
    before, after = tensors_in(case.original), tensors_in(case.out)
    ignored = json.loads((case.out / "config.json").read_text())["quantization_config"]["ignore"]
    assert "lm_head" in ignored and ("lm_head.weight" in after) == (family != "llama")
    for name, tensor in before.items():
        if any(part in name for part in KEPT):
            torch.testing.assert_close(after[name], tensor, rtol=0, atol=0)
            assert tensor.ndim == 1 or name.removesuffix(".weight") in ignored
            continue
        assert name.removesuffix(".weight") not in ignored
        for old, new in GRANITE.items():
            name = name.replace(old, new)
        assert 0.01 < error(decode(after, name), tensor) < (0.04 if "FP8" in scheme else 0.11)
    assert case.report["original_bytes"] == sum(each.nbytes for each in before.values())
    files = case.out.glob("*.safetensors")
    assert case.report["bytes"] == sum(file.stat().st_size for file in files)
    assert (case.report["scheme"], case.report["skipped"]) == (scheme, [])


@each_case
def test_plain_transformers_loads_what_is_stored(made, family, scheme, tmp_path):
    case = made(family, scheme)
    plain, info = AutoModelForCausalLM.from_pretrained(case.out, output_loading_info=True)
    assert not info["missing_keys"] and all("_scale" in key for key in info["unexpected_keys"])
    assert logprobs(plain).isfinite().all()

    stored = tensors_in(case.out)
    state = {name: each for name, each in stored.items() if "_scale" not in name}
    for name in {key.removesuffix("_packed") for key in state}:
        if f"{name}_scale" in stored:
            state.pop(f"{name}_packed", None)
            state[name] = decode(stored, name)
    config = models.load_config(str(case.original))
    expected = type(plain).from_pretrained(None, config=config, state_dict=state)
    ours = models.load_model(str(case.out), CPU)
    assert {each.dtype for each in ours.parameters()} == {torch.float32}
    for name, parameter in expected.named_parameters():
        for model in (plain, ours):
            torch.testing.assert_close(
                model.get_parameter(name).float(), parameter.float(), rtol=0.02, atol=0
            )


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "NVFP4A16", "NVFP4"])
def test_the_reported_kl_is_that_of_the_saved_model(made, scheme):
    case = made("qwen3_moe", scheme)
    before, after = (logprobs(models.load_model(str(f), CPU)) for f in (case.original, case.out))
    report = case.report
    assert report["kl_weights_only"] == pytest.approx(kl(before, after), rel=0.03)
    assert report["tokens"] == len(before)
    assert report["activations_quantized"] == (scheme != "NVFP4A16")
    assert (report["kl"] > report["kl_weights_only"]) == report["activations_quantized"]


def test_activations_are_rounded_as_the_library_rounds_them(made):
    case = made("llama", "FP8_DYNAMIC")
    plain = AutoModelForCausalLM.from_pretrained(case.out, dtype=torch.float32)
    expected = kl(logprobs(models.load_model(str(case.original), CPU)), logprobs(plain))
    assert case.report["kl"] == pytest.approx(expected, rel=0.15)


def test_kl_runs_from_the_original_to_the_other():
    original, other = torch.tensor([[0.6, 0.4]]).log(), torch.tensor([[0.01, 0.99]]).log()
    assert passes.compare([original], [other]) == pytest.approx((2.0941, 0), abs=1e-4)


def test_what_vllm_fuses_shares_its_global_scales(made):
    dense, moe = (tensors_in(made(*c).out) for c in (("llama", "NVFP4A16"), ("qwen3_moe", "NVFP4")))
    attention = [f"self_attn.{letter}_proj" for letter in "qkv"]
    experts = [f"mlp.experts.{n}.{part}_proj" for n in range(4) for part in ("gate", "up")]
    for tensors, modules, kind in [
        (dense, attention, "weight"),
        (dense, ["mlp.gate_proj", "mlp.up_proj"], "weight"),
        (moe, attention, "input"),
        (moe, experts, "weight"),
        (moe, experts, "input"),
    ]:
        names = (f"model.layers.1.{module}.{kind}_global_scale" for module in modules)
        assert len({tensors[name].item() for name in names}) == 1


def test_calibration_finds_the_largest_input_inside_the_experts(made):
    case = made("qwen3_moe", "NVFP4")
    model, seen = models.load_model(str(case.original), CPU), []
    experts = model.model.layers[1].mlp.experts
    experts.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    logprobs(model, CALIBRATION)
    hidden, chosen, _ = seen
    gate, up = torch.einsum("th,tkoh->tko", hidden, experts.gate_up_proj[chosen]).chunk(2, -1)
    stored = tensors_in(case.out)
    for part, value in {"up": hidden, "down": experts.act_fn(gate) * up}.items():
        scale = stored[f"model.layers.1.mlp.experts.3.{part}_proj.input_global_scale"]
        assert scale.item() == pytest.approx(448 * 6 / value.abs().max().item(), rel=1e-4)


def test_small_experts_survive_a_global_scale_of_one(tmp_path):
    original = saved(small_model("qwen3_moe", initializer_range=0.005), tmp_path / "original")
    quantized(original, "NVFP4A16", tmp_path / "out")
    name = "model.layers.0.mlp.experts.0.up_proj.weight"
    assert error(decode(tensors_in(tmp_path / "out"), name), tensors_in(original)[name]) < 0.12


@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "NVFP4A16"])
def test_zeros_stay_zeros_in_float16(tmp_path, scheme):
    model = small_model("llama").half()
    model.model.layers[0].mlp.requires_grad_(False).apply(
        lambda module: [each.zero_() for each in module.parameters()]
    )
    report = quantized(saved(model, tmp_path / "original"), scheme, tmp_path / "out")
    assert not decode(tensors_in(tmp_path / "out"), "model.layers.0.mlp.up_proj.weight").any()
    assert 0 < report["kl"] < 0.01


def test_a_width_that_the_group_does_not_divide_is_kept_and_named(tmp_path):
    original = saved(small_model("llama", intermediate_size=24), tmp_path / "original")
    report = quantized(original, "NVFP4A16", tmp_path / "out")
    assert report["skipped"] == [f"model.layers.{number}.mlp.down_proj" for number in (0, 1)]
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    name = "model.layers.0.mlp.down_proj.weight"
    assert plain.get_parameter(name).equal(tensors_in(original)[name])


def test_experts_that_were_saved_fused_get_the_usual_names(made, tmp_path):
    original = saved(small_model("mixtral"), tmp_path / "original", save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in tensors_in(original)
    quantized(original, "NVFP4A16", tmp_path / "out")
    assert tensors_in(tmp_path / "out").keys() == tensors_in(made("mixtral", "NVFP4A16").out).keys()


def test_passes_leave_the_model_as_it_was():
    model = small_model("mixtral")
    passes.calibrate(model, make_plan(model, 16), [torch.arange(9)])
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("form", ["fp8", "nvfp4"])
def test_a_stored_sample_still_loads(form):
    stored = ROOT / "tests/stored/quantized-1"
    original, model = (models.load_model(str(stored / name), CPU) for name in ("original", form))
    name = "model.layers.0.mlp.experts.gate_up_proj"
    assert 0.01 < error(model.get_parameter(name), original.get_parameter(name)) < 0.11
