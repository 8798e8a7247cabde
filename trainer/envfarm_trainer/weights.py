"""The store through which each version of the weights travels from trainer to sampler."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

# Readers load version n before n + 1 is trained. One more is kept for a reader that lags.
_VERSIONS_KEPT = 2


def publish(model: nn.Module, store: Path, version: int) -> None:
    partial = store / ".partial"
    save_file({name: p.detach().contiguous() for name, p in model.named_parameters()}, partial)
    partial.replace(_path(store, version))
    _path(store, version - _VERSIONS_KEPT).unlink(missing_ok=True)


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
    return store / f"version-{version:06}.safetensors"
