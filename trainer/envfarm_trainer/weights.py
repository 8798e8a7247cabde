"""The store through which each version of the weights travels from trainer to sampler.

The embedded sampler reads one file, with the parameters as they are named in memory. An engine
reads a checkpoint, whose names and shapes can differ: fused experts are split or renamed.
"""

import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import PreTrainedModel

from envfarm.errors import TrainerError
from envfarm_trainer.preflight import first_line
from envfarm_trainer.store import checkpoint

# Readers load version n before n + 1 is trained. One more is kept for a reader that lags.
_VERSIONS_KEPT = 2


def publish(model: nn.Module, store: Path, version: int) -> None:
    partial = store / ".partial"
    save_file({name: p.detach().contiguous() for name, p in model.named_parameters()}, partial)
    partial.replace(_path(store, version))
    _path(store, version - _VERSIONS_KEPT).unlink(missing_ok=True)


def publish_checkpoint(
    model: PreTrainedModel, dtype: torch.dtype, store: Path, version: int
) -> None:
    partial = store / ".partial"
    # Keyed by parameter, so that tied weights stay one tensor and are written once.
    cast = {parameter: parameter.detach().to("cpu", dtype) for parameter in model.parameters()}
    tensors = {name: cast.get(t, t) for name, t in model.state_dict(keep_vars=True).items()}
    shutil.rmtree(checkpoint(store, version - _VERSIONS_KEPT), ignore_errors=True)
    try:
        model.save_pretrained(partial, state_dict=tensors)
        # safetensors writes for the owner alone, and an engine may run as another user.
        for file in partial.glob("*.safetensors"):
            shutil.copymode(partial / "config.json", file)
        partial.rename(checkpoint(store, version))
    except (OSError, SafetensorError) as error:
        raise TrainerError(f"cannot write weights to {store}: {first_line(error)}") from None


@torch.no_grad()
def load(model: nn.Module, store: Path, version: int) -> None:
    """Changes every parameter, or none."""
    tensors = load_file(_path(store, version))
    parameters = dict(model.named_parameters())
    if {n: t.shape for n, t in tensors.items()} != {n: p.shape for n, p in parameters.items()}:
        raise ValueError(f"version {version} holds the weights of another model")
    for name, parameter in parameters.items():
        parameter.copy_(tensors[name])


def _path(store: Path, version: int) -> Path:
    return checkpoint(store, version).with_suffix(".safetensors")
