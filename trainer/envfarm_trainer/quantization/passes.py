"""Forward passes, to calibrate and to measure: in float32, but with only one layer held so."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from compressed_tensors.quantization import fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from compressed_tensors.utils import patch_attr
from torch import Tensor, nn
from transformers import PreTrainedModel

from envfarm.errors import InputError
from envfarm_trainer import models
from envfarm_trainer.quantization.encoding import global_scale
from envfarm_trainer.quantization.plan import Plan, module_of

Tap = Callable[[str, Tensor], Tensor]
"""Takes a parameter's name and what it is about to multiply, and returns what it will."""


def predict(model: PreTrainedModel, windows: Iterable[Tensor], last: int = 0) -> Iterator[Tensor]:
    """Each window's log-probs, for all its tokens or the `last` few."""
    for window in windows:
        with _in_float32(model):
            logits = model(input_ids=window[None], use_cache=False, logits_to_keep=last).logits
        yield logits[0].log_softmax(-1)


def compare(originals: list[Tensor], others: Iterable[Tensor]) -> tuple[float, float]:
    """Means over tokens: KL(original || other) in nats, and whether the likeliest is the same."""
    kl = agreed = 0.0
    for original, other in zip(originals, others, strict=True):
        kl += (original - other).mul_(original.exp()).sum().item()
        agreed += (original.argmax(-1) == other.argmax(-1)).sum().item()
    tokens = sum(map(len, originals))
    return kl / tokens, agreed / tokens


def calibrate(model: PreTrainedModel, plan: Plan, windows: list[Tensor]) -> dict[str, Tensor]:
    """The global scale of each parameter's input. A layer's experts share theirs, as in vLLM."""
    largest = dict.fromkeys(plan.sources.values(), torch.zeros(()))

    def observe(name: str, value: Tensor) -> Tensor:
        largest[name] = largest[name].maximum(value.abs().max())
        return value

    with _tapped(model, plan, observe):
        for _ in predict(model, windows, last=1):
            pass
    if idle := [name for name, each in largest.items() if not each]:
        raise InputError(f"cannot calibrate '{idle[0]}', as it got no input; drop --calibration")
    return {name: global_scale(each) for name, each in largest.items()}


@contextmanager
def rounding_inputs(
    model: PreTrainedModel, plan: Plan, rule: Any, scales: Mapping[str, Tensor]
) -> Iterator[None]:
    """As vLLM's kernels do. transformers would leave the experts' inputs as they are."""

    def rounded(name: str, value: Tensor) -> Tensor:
        rows, shared = value.flatten(0, -2), scales.get(name)
        scale, zero = compute_dynamic_scales_and_zp(rows, rule, model, shared)
        result: Tensor = fake_quantize(rows, scale, zero, rule, shared)
        return result.view_as(value)

    with _tapped(model, plan, rounded):
        yield


@contextmanager
def _tapped(model: PreTrainedModel, plan: Plan, tap: Tap) -> Iterator[None]:
    def before(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tap(name, inputs[0]), *inputs[1:]

    def after(name: str, activation: Callable[[Tensor], Tensor], value: Tensor) -> Tensor:
        return tap(name, activation(value))

    with ExitStack() as taps:
        for name in set(plan.sources.values()):
            module = model.get_submodule(module_of(name))
            if name.endswith(".experts.down_proj"):  # Its input is made inside the module.
                tapped = partial(after, name, module._apply_gate)  # type: ignore[arg-type]
                taps.enter_context(patch_attr(module, "_apply_gate", tapped))
            else:
                taps.enter_context(module.register_forward_pre_hook(partial(before, name)))
        yield


@contextmanager
def _in_float32(model: PreTrainedModel) -> Iterator[None]:
    """16 bits are slow on most CPUs, and their own rounding would count as error."""
    stored = {parameter: parameter.data for parameter in model.parameters()}

    def widen(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = stored[parameter].float()

    def restore(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = stored[parameter]

    layers = models.layers(model)
    with ExitStack() as undo:
        undo.callback(restore, stored)
        widen(stored.keys() - {each for layer in layers for each in layer.parameters()})
        for layer in layers:
            undo.enter_context(layer.register_forward_pre_hook(lambda m, _: widen(m.parameters())))
            undo.enter_context(layer.register_forward_hook(lambda m, *_: restore(m.parameters())))
        yield
