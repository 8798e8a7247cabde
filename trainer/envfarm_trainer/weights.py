"""Readies a version of the weights beside a model that is in use, and then swaps it in.

Tensors that change are built anew, so the model's own are only read until the swap. That
exchanges pointers, which takes no longer for large tensors than for small ones.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from envfarm.errors import InputError, PolicyError
from envfarm_trainer.deltas.following import catch_up
from envfarm_trainer.deltas.format import Bytes, Reader, blank_blocks, blocks_of
from envfarm_trainer.deltas.manifest import Entry
from envfarm_trainer.preflight import first_line
from envfarm_trainer.store import Store

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class Staged(NamedTuple):
    version: int
    tensors: list[tuple[nn.Parameter, Tensor]]
    unrounded: dict[str, Tensor]
    """What the store holds in a wider dtype than the model's. The next delta needs it whole."""


class Weights:
    """`stage` may run while the model does. `swap` must not."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = dict(model.named_parameters())
        self._version: int | None = None
        """None while the model is as it was loaded."""
        self._unrounded: dict[str, Tensor] = {}

    def stage(self, store: Store, version: int) -> Staged:
        """Raises `PolicyError` unless every tensor is the trainer's, bit for bit."""
        held = None if self._version is None else (self._version, dict[str, Tensor]())
        bases: dict[str, Tensor] = {**self._parameters, **self._unrounded}
        try:
            changed = catch_up(store, held, version, partial(_advance, bases))
            unrounded = {
                name: tensor
                for name, tensor in (self._unrounded | changed).items()
                if tensor.dtype != self._parameters[name].dtype != torch.float32
            }
            return Staged(version, self._fitted(changed), unrounded)
        except (MemoryError, RuntimeError) as error:  # The second is torch's lack of memory.
            raise PolicyError(f"cannot load version {version}: {first_line(error)}") from None

    def stage_model(self, model: nn.Module, version: int) -> Staged:
        tensors = {name: parameter.detach() for name, parameter in model.named_parameters()}
        check_shapes(self._parameters, {name: tensor.shape for name, tensor in tensors.items()})
        return Staged(version, self._fitted(tensors), {})

    def _fitted(self, tensors: dict[str, Tensor]) -> list[tuple[nn.Parameter, Tensor]]:
        pairs = ((self._parameters[name], tensor) for name, tensor in tensors.items())
        return [(old, new.to(old.device, old.dtype)) for old, new in pairs]

    def swap(self, staged: Staged) -> None:
        """The old tensors take the new ones' place in `staged`, as it takes time to free them."""
        for place, (parameter, tensor) in enumerate(staged.tensors):
            staged.tensors[place], parameter.data = (parameter, parameter.data), tensor
        self._version, self._unrounded = staged.version, staged.unrounded


def check_shapes(parameters: Mapping[str, Tensor], shapes: Mapping[str, object]) -> None:
    needed: Mapping[str, object] = {name: each.shape for name, each in parameters.items()}
    if odd := [name for name, _ in shapes.items() ^ needed.items()]:
        raise InputError(f"holds the weights of another model, as tensor '{min(odd)}' shows")


def _advance(
    parameters: dict[str, Tensor], earlier: dict[str, Tensor] | None, delta: Reader
) -> dict[str, Tensor]:
    """Takes and returns the tensors that differ from the parameters."""
    _check_fit(parameters, delta.manifest.entries)
    changed, earlier = {}, earlier or {}
    for entry in delta.manifest.entries:
        if (name := entry.tensor) is None:
            deque(delta.patch(entry, partial(blank_blocks, entry.size)), maxlen=0)
            continue
        is_staged = name in earlier
        tensor = _patched(delta, entry, earlier.pop(name, parameters[name].detach()))
        if is_staged or not entry.base or entry.base.checksum != entry.checksum:
            changed[name] = tensor
    return changed


def _patched(delta: Reader, entry: Entry, base: Tensor) -> Tensor:
    tensor = torch.empty(entry.shape, dtype=_DTYPES[entry.dtype])

    def blocks() -> Iterator[Bytes]:
        if entry.base:
            # On one thread, as sampling needs the others.
            np.copyto(_bytes(tensor), _bytes(base.to("cpu", tensor.dtype)))
        return blocks_of(_bytes(tensor))

    deque(delta.patch(entry, blocks), maxlen=0)
    return tensor


def _check_fit(parameters: dict[str, Tensor], entries: list[Entry]) -> None:
    shapes = {
        entry.tensor: entry.shape if prod(entry.shape) * entry.width == entry.size else None
        for entry in entries
        if entry.tensor is not None
    }
    check_shapes(parameters, shapes)
    if odd := [e.dtype for e in entries if e.tensor is not None and e.dtype not in _DTYPES]:
        raise InputError(f"holds weights in {odd[0]}, which the sampler does not run")


def _bytes(tensor: Tensor) -> Bytes:
    return tensor.reshape(-1).view(torch.uint8).numpy()
