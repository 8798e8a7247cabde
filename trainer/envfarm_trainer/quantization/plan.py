"""Which of a model's matrices are quantized, and under what names a checkpoint holds them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from envfarm.errors import InputError
from envfarm_trainer import models
from envfarm_trainer.routers import has_experts

# A router, or the gate of a shared expert. `gate_proj` is neither.
_GATE = re.compile(r"\.(gate|router|\w+_gate)\.")
_EXPERTS = (".experts.gate_up_proj", ".experts.down_proj")


@dataclass(frozen=True)
class Plan:
    sources: dict[str, str]
    """For each tensor of the checkpoint that is quantized, the parameter that holds it."""
    ignored: list[str]
    """The other matrices' modules, as both transformers and the checkpoint name them."""
    too_odd: list[str]
    """Those among them that stay only because their width is no multiple of the group."""


def make_plan(model: PreTrainedModel, group: int | None) -> Plan:
    """Raises `InputError` unless the bulk of the model can be quantized and loaded back."""
    matrices = _matrices(model)
    if has_experts(model):
        _check_experts(model, {n: each for n, each in matrices.items() if is_experts(n)}, group)
    odd = [name for name, each in matrices.items() if each.shape[-1] % (group or 1)]
    sources = {
        key: name
        for name, each in matrices.items()
        if name not in odd
        for key in _stored(model, {name: each})
    }
    if not sources:
        which = f" whose width is a multiple of {group}" if odd else ""
        raise InputError(f"this '{model.config.model_type}' model has no linear layer{which}")
    rest = dict(model.named_parameters(remove_duplicate=False))
    for name in set(sources.values()):
        del rest[name]
    ignored = {module_of(n) for n, each in (rest | _stored(model, rest)).items() if each.ndim == 2}
    return Plan(sources, sorted(ignored), [module_of(name) for name in odd])


def is_experts(parameter: str) -> bool:
    return parameter.endswith(_EXPERTS)


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _matrices(model: PreTrainedModel) -> dict[str, Tensor]:
    """The decoder layers' linear weights and experts. Embeddings and the head lie outside them."""
    decoder = model.get_decoder()  # type: ignore[no-untyped-call]
    inside = {each for layer in models.layers(decoder) for each in layer.modules()}
    return {
        name: parameter
        for prefix, module in model.named_modules()
        if module in inside
        for name, parameter in module.named_parameters(prefix, recurse=False)
        if is_experts(name)
        or (type(module) is nn.Linear and parameter is module.weight and not _GATE.search(name))
    }


def _stored(model: PreTrainedModel, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    shapes = {name: each.detach().to("meta") for name, each in parameters.items()}
    return dict(revert_weight_conversion(model, shapes))


def _check_experts(model: PreTrainedModel, experts: dict[str, Tensor], group: int | None) -> None:
    family = model.config.model_type
    are_split = all(each.ndim == 2 for each in _stored(model, experts).values())
    if not experts or not (are_split or family == "granitemoe"):
        raise InputError(f"transformers cannot load the experts of '{family}' models quantized")
    if group and not are_split:
        raise InputError(
            f"transformers cannot load the experts of '{family}' models in nvfp4; use --format fp8"
        )
    if group and (odd := [each.shape[-1] for each in experts.values() if each.shape[-1] % group]):
        raise InputError(
            f"its experts have a width of {odd[0]}, and nvfp4 needs a multiple of {group};"
            " use --format fp8"
        )
