"""Turns a stream of parameters into the files of a checkpoint, one layer at a time."""

import copy
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from typing import TypeAlias

import torch
from safetensors.torch import save
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

Files: TypeAlias = Iterator[tuple[str, bytes]]
_Named: TypeAlias = Iterable[tuple[str, Tensor]]


def for_sampler(model: PreTrainedModel, weights: _Named, dtype: torch.dtype) -> Files:
    """The parameters alone, as they are named in memory."""
    layers = _layers(model, weights, dtype)
    return (_shard(number, layer) for number, layer in enumerate(layers))


def for_engines(
    model: PreTrainedModel,
    weights: _Named,
    dtype: torch.dtype,
    encode: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict,
) -> Files:
    """A whole checkpoint, whose names and shapes can differ: fused experts are split or renamed."""
    places: dict[str, str] = {}
    for number, layer in enumerate(chain(_layers(model, weights, dtype), _buffers(model))):
        tensors = encode(revert_weight_conversion(model, layer))
        name, data = _shard(number, tensors)
        places |= dict.fromkeys(tensors, name)
        yield name, data
    index = {"metadata": {}, "weight_map": places}
    yield "model.safetensors.index.json", json.dumps(index).encode()
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [type(model).__name__.removeprefix("FSDP")]
    yield "config.json", config.to_json_string().encode()
    yield "generation_config.json", model.generation_config.to_json_string().encode()


def _layers(
    model: PreTrainedModel, weights: _Named, dtype: torch.dtype
) -> Iterator[dict[str, Tensor]]:
    """Tensors that a checkpoint joins into one are in the same layer."""
    # Some routers stay in float32, whatever the rest of the model is loaded in.
    exact = getattr(model, "_keep_in_fp32_modules_strict", None) or ()

    def cast(name: str, tensor: Tensor) -> Tensor:
        return tensor.to(torch.float32 if any(part in name for part in exact) else dtype).cpu()

    for _, layer in groupby(weights, lambda named: re.split(r"(?<=\d)\.", named[0])[0]):
        yield {name: cast(name, tensor) for name, tensor in layer}


def _buffers(model: PreTrainedModel) -> Iterator[dict[str, Tensor]]:
    """Such as a router's bias, which keeps its own precision."""
    kept = {
        name: buffer.cpu()
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(prefix, recurse=False)
        if name.rpartition(".")[2] not in module._non_persistent_buffers_set
    }
    if kept:
        yield kept


def _shard(number: int, tensors: dict[str, Tensor]) -> tuple[str, bytes]:
    packed = {name: tensor.contiguous() for name, tensor in tensors.items()}
    return f"model-{number:05}.safetensors", save(packed, {"format": "pt"})
