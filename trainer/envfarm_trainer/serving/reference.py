"""A plain transformers model with one version's weights, to swap in or to check engines against."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from envfarm.config import Sampling
from envfarm.episode import Segment
from envfarm.errors import InputError, WeightsRefused
from envfarm_trainer import models
from envfarm_trainer.decoding import head
from envfarm_trainer.preflight import first_line
from envfarm_trainer.weights import check_shapes


@contextmanager
def loading(version: int) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, OSError, RuntimeError, SafetensorError) as error:
        raise WeightsRefused(f"cannot load version {version}: {first_line(error)}") from None


def load_checkpoint(folder: Path) -> PreTrainedModel:
    """In float32, as transformers makes any other the whole process's default while it loads."""
    return models.load_model(str(folder), torch.device("cpu"))


def prepare(
    served: str, sampling: Sampling, folder: Path, converted: Path | None
) -> PreTrainedModel:
    """With `converted`, the folder has only tensors, and a checkpoint of them is written there."""
    # A GPU here is most likely the engines'.
    device = models.prepare(
        "cpu" if sampling.device == "auto" else sampling.device, sampling.threads
    )
    dtype = "float32" if sampling.dtype == "auto" else sampling.dtype
    model = models.load_model(served if converted else str(folder), device, dtype)
    if converted:
        _fill(model, folder)
        model.save_pretrained(converted)
    else:
        shapes = {name: each.shape for name, each in model.named_parameters()}
        check_shapes(dict(_outline(served).named_parameters()), shapes)
    head.widen(model)
    return model


@torch.inference_mode()
def score(model: PreTrainedModel, segments: Sequence[Segment]) -> list[float]:
    """The log-probs of the sampled tokens, at temperature 1."""
    scores: list[float] = []
    for segment in segments:
        ids = torch.tensor(segment.token_ids, device=model.device)
        logits = model(input_ids=ids[None, :-1], use_cache=False).logits[0].float()
        chosen = logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0].cpu()
        scores += chosen[torch.tensor(segment.loss_mask[1:])].tolist()
    return scores


@torch.no_grad()
def _fill(model: PreTrainedModel, folder: Path) -> None:
    tensors = {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}
    parameters = dict(model.named_parameters())
    check_shapes(parameters, {name: tensor.shape for name, tensor in tensors.items()})
    for name, parameter in parameters.items():
        parameter.copy_(tensors[name])


def _outline(name: str) -> torch.nn.Module:
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    with torch.device("meta"):
        return cast(torch.nn.Module, cast(Any, AutoModelForCausalLM).from_config(config))
