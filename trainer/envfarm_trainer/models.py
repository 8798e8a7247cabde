"""Loads and saves transformers models, quietly and with one-line errors."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GradientCheckpointingLayer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from envfarm.errors import InputError
from envfarm_trainer.preflight import first_line
from envfarm_trainer.routers import has_experts

UNIT_SCALES = "experts_have_unit_global_scale"
"""The key with which `envfarm weights quantize` marks an NVFP4 model's config."""


def prepare(device: str, threads: int | None) -> torch.device:
    """Sets torch up. Call it in the thread that will compute, as thread counts are per thread."""
    for library in ("transformers", "huggingface_hub"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    if threads:
        torch.set_num_threads(threads)
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    chosen = torch.device(device)
    if chosen.type == "cuda" and (chosen.index or 0) >= (found := torch.cuda.device_count()):
        raise InputError(f"device '{device}' is not available: torch finds {found} CUDA devices")
    return chosen


def load_config(name: str) -> PreTrainedConfig:
    with _loading(name):
        config: PreTrainedConfig = AutoConfig.from_pretrained(name, trust_remote_code=False)
    return config


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    # The config goes first because its errors say what is wrong with the name.
    config = load_config(name)
    with _loading(name):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            name, config=config, trust_remote_code=False
        )
    return tokenizer


def load_model(
    name: str, device: torch.device, dtype: torch.dtype | str = torch.float32
) -> PreTrainedModel:
    """The model in eval mode: with dropout, a trainer's log-probs would not be the sampler's.

    On the `meta` device it has the shapes and types, and takes no memory. Compressed weights
    are expanded as they are read, so the result is a plain model.
    """
    placed = {"device_map": "meta"} if device.type == "meta" else {}
    if compression := _compression(config := load_config(name)):
        compression["dequantize"] = True
    with _loading(name):
        loaded, report = cast(Any, AutoModelForCausalLM).from_pretrained(
            name,
            config=config,
            dtype=dtype,
            trust_remote_code=False,
            # They are code from the hub, chosen for inference: some have no backward pass.
            use_kernels=False,
            output_loading_info=True,
            **placed,
        )
        model: PreTrainedModel = loaded.to(device).eval()
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"cannot load model {name}: its checkpoint has no {missing[0]}")
    if "nvfp4-pack-quantized" in str(compression) and has_experts(model):
        _mend_nvfp4_experts(name, model)
    return model


def check_trainable(name: str) -> None:
    if _compression(load_config(name)):
        raise InputError(f"cannot train model {name}: it is quantized; train the original instead")


def _compression(config: PreTrainedConfig) -> dict[str, Any] | None:
    table = getattr(config, "quantization_config", None)
    is_compressed = isinstance(table, dict) and table.get("quant_method") == "compressed-tensors"
    return table if is_compressed else None


def _mend_nvfp4_experts(name: str, model: PreTrainedModel) -> None:
    if not getattr(model.config, UNIT_SCALES, False):
        raise InputError(
            f"cannot load model {name}: transformers ignores the global scales of NVFP4 experts;"
            " make it from the original with `envfarm weights quantize`"
        )
    for parameter in model.parameters():
        if parameter.ndim == 3:  # They are unpacked to bfloat16, whatever dtype was asked for.
            parameter.data = parameter.data.to(model.dtype)


def save(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, directory: Path) -> None:
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def layers(model: PreTrainedModel) -> list[torch.nn.Module]:
    """The blocks that are sharded, and recomputed, one at a time."""
    return [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]


def context_tokens(model: PreTrainedModel, at_most: int) -> int:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(limit or at_most, at_most)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub, safetensors and tokenizers share no base class.
        raise InputError(f"cannot load model {name}: {first_line(error)}") from None
