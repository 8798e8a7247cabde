"""Tiny models to quantize, and a reader of the formats that shares no code with their writer."""

import torch
from safetensors.torch import load_file

from envfarm_trainer.quantization import quantize
from trainer.tiny import make_model, tokenizer

TEXT = "def mean(values):\n    return sum(values) / len(values)"
CALIBRATION = "hello there, for each line in the file: print(line.upper())"
CASES = [
    ("llama", "FP8_DYNAMIC"),
    ("llama", "NVFP4A16"),
    ("qwen3_moe", "FP8_DYNAMIC"),
    ("qwen3_moe", "NVFP4A16"),
    ("qwen3_moe", "NVFP4"),
    ("qwen2_moe", "NVFP4A16"),
    ("mixtral", "FP8_DYNAMIC"),
    ("mixtral", "NVFP4A16"),
    ("granitemoe", "FP8_DYNAMIC"),
]
_PECULIAR = {
    "llama": {"tie_word_embeddings": True},
    "qwen2_moe": {"shared_expert_intermediate_size": 32},
}
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def small_model(family, **overrides):
    """With weights as small as a real model's, which is what strains the scales."""
    shape = {"hidden_size": 64, "intermediate_size": 32, "initializer_range": 0.02}
    shape |= {} if family == "llama" else {"moe_intermediate_size": 32}
    model = make_model(family, **shape | _PECULIAR.get(family, {}) | overrides)
    # The demo's is saved in float32, and most others in bfloat16.
    return model if family == "qwen3_moe" else model.bfloat16()


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def quantized(original, scheme, out):
    """Returns the report."""
    text, calibration = out.with_suffix(".text"), out.with_suffix(".calibration")
    text.write_text(TEXT)
    calibration.write_text(CALIBRATION)
    form = "fp8" if scheme == "FP8_DYNAMIC" else "nvfp4"
    return quantize(str(original), form, out, text, calibration if scheme == "NVFP4" else None)


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def decode(tensors, name):
    """The weight that `name`, `name_packed` and their scales stand for."""
    scale = tensors[f"{name}_scale"].float()
    if name in tensors:
        assert tensors[name].dtype == torch.float8_e4m3fn
        return tensors[name].float() * scale
    packed, shared = tensors[f"{name}_packed"].long(), tensors[f"{name}_global_scale"]
    values = _FP4[torch.stack([packed & 15, packed >> 4], -1).flatten(-2)]
    # As vLLM, which keeps one for each fused matrix: the largest, or an expert's first.
    shared = shared.reshape(len(values), -1)[:, :1, None] if values.ndim == 3 else shared.max()
    return values * scale.repeat_interleave(16, -1) / shared


def error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()
