"""Writes a quantized checkpoint, loads it back and measures it. One model is held at a time."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from envfarm.errors import InputError
from envfarm.inputs import naming
from envfarm_trainer import models, shards
from envfarm_trainer.quantization import encoding, passes
from envfarm_trainer.quantization.plan import Plan, is_experts, make_plan

_WINDOW, _MEASURED_TOKENS, _CALIBRATION_TOKENS = 512, 2048, 32768
_CHARS_A_TOKEN_AT_MOST, _SAMPLED_ROWS = 32, 64
# FP8 leaves a relative error of 0.03 and NVFP4 one of 0.1. A scale that is lost leaves 1 or more.
_WORST_ERROR = 0.3


@dataclass(frozen=True)
class _Original:
    """What is kept of the model once it is written."""

    plan: Plan
    input_scales: dict[str, Tensor]
    windows: list[Tensor]
    logprobs: list[Tensor]
    rows: dict[str, Tensor]
    bytes: int


@torch.no_grad()
def run(name: str, form: str, folder: Path, text: str, calibration: str | None) -> dict[str, Any]:
    cpu = models.prepare("cpu", threads=None)
    if getattr(models.load_config(name), "quantization_config", None):
        raise InputError(f"{name}: already quantized; start from the original")
    preset, scheme = encoding.scheme_for(form, bool(calibration))
    original = _write(name, scheme, folder, text, calibration)
    model = models.load_model(str(folder), cpu, "auto")
    with naming(name):
        _check_rows(original.rows, _sample_rows(model))

    def measure() -> tuple[float, float]:
        return passes.compare(original.logprobs, passes.predict(model, original.windows))

    kl, agreement = weights_only = measure()
    if rule := scheme.input_activations:
        with passes.rounding_inputs(model, original.plan, rule, original.input_scales):
            kl, agreement = measure()
    return {
        "scheme": preset,
        "original_bytes": original.bytes,
        "bytes": sum(file.stat().st_size for file in folder.glob("*.safetensors")),
        "activations_quantized": bool(rule),
        "kl": kl,
        "kl_weights_only": weights_only[0],
        "top1_agreement": agreement,
        "tokens": sum(map(len, original.windows)),
        "skipped": original.plan.too_odd,
    }


def _write(name: str, scheme: Any, folder: Path, text: str, calibration: str | None) -> _Original:
    tokenizer = models.load_tokenizer(name)
    model = models.load_model(name, torch.device("cpu"), "auto")
    # So that the result has the family's usual names, whichever the original had.
    vars(model).pop("_weight_conversions", None)
    with naming(name):
        plan = make_plan(model, scheme.weights.group_size)
        _check_finite(model)
        windows = _windows(model, tokenizer, text, _MEASURED_TOKENS)
        logprobs = list(passes.predict(model, windows))
        if not all(each.isfinite().all() for each in logprobs):
            raise InputError("damaged: its logits are not finite")
        scales = {}
        if calibration:
            samples = _windows(model, tokenizer, calibration, _CALIBRATION_TOKENS)
            scales = passes.calibrate(model, plan, samples)
    folder.mkdir()
    encode = encoding.Encoder(scheme, plan, scales)
    for file, data in shards.for_engines(model, model.named_parameters(), model.dtype, encode):
        (folder / file).write_bytes(data)
    _declare(folder / "config.json", scheme, plan)
    tokenizer.save_pretrained(folder)
    size = sum(parameter.nbytes for parameter in model.parameters())
    return _Original(plan, scales, windows, logprobs, _sample_rows(model), size)


def _declare(path: Path, scheme: Any, plan: Plan) -> None:
    config = json.loads(path.read_bytes())
    config["quantization_config"] = encoding.describe(scheme, plan)
    if scheme.weights.group_size:
        config["dtype"] = "bfloat16"  # The library unpacks to it, whatever the rest is loaded in.
        if any(map(is_experts, plan.sources.values())):
            config[models.UNIT_SCALES] = True
    path.write_text(json.dumps(config, indent=2) + "\n")


def _windows(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str, limit: int
) -> list[Tensor]:
    """The start of the text, in pieces that each begin as the tokenizer begins a text."""
    start = [each for each in tokenizer.encode("") if each == tokenizer.bos_token_id][:1]
    ids = tokenizer.encode(text[: limit * _CHARS_A_TOKEN_AT_MOST], add_special_tokens=False)[:limit]
    if not ids or max(ids) >= model.config.get_text_config().vocab_size:
        raise InputError("its tokenizer is missing, or is another model's")
    size = models.context_tokens(model, _WINDOW) - len(start)
    return [torch.tensor(start + ids[at : at + size]) for at in range(0, len(ids), size)]


def _check_finite(model: PreTrainedModel) -> None:
    for name, parameter in model.named_parameters():
        if parameter.numel() and not torch.stack(parameter.aminmax()).isfinite().all():
            raise InputError(f"damaged: tensor '{name}' has values that are not finite")


def _sample_rows(model: PreTrainedModel) -> dict[str, Tensor]:
    tables = {n: each.flatten(0, -2) for n, each in model.named_parameters() if each.ndim > 1}
    return {n: each[:: len(each) // _SAMPLED_ROWS + 1].clone() for n, each in tables.items()}


def _check_rows(originals: dict[str, Tensor], loaded: dict[str, Tensor]) -> None:
    """transformers does not complain of a scale that it has no place for."""
    for name, original in originals.items():
        size, error = original.float().norm(), (loaded[name].float() - original).norm()
        if not error <= _WORST_ERROR * size:
            raise InputError(
                f"this format cannot hold tensor '{name}': it loads back {error / size:.0%} off"
            )
