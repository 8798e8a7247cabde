"""Low-rank adapters from peft, on a model's linear layers and its fused experts.

Routers, embeddings, norms and the output head stay as they are.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

import peft
import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from envfarm.config.size import LoraConfig
from envfarm.errors import InputError
from envfarm_trainer import models

# Not beside the model's files, where transformers would load it in their place.
_FILE = "adapter/adapter_model.safetensors"
_NAME = "default"
_ROUTER = re.compile(r"\.(gate|router)(\.|$)")


class Adapters:
    """Making one freezes the model, and puts adapters in it that change nothing yet."""

    def __init__(self, model: PreTrainedModel, config: LoraConfig, seed: int) -> None:
        self._peft = _peft_config(model, config)
        self._scale = config.alpha / config.rank
        torch.manual_seed(seed)
        # A copy: peft shortens the layers' names, and on loading would take some for the experts'.
        peft.inject_adapter_in_model(deepcopy(self._peft), model).eval()
        self._layers = {
            _weight_name(name, layer): (name, layer)
            for name, layer in model.named_modules()
            if isinstance(layer, LoraLayer)
        }

    def name_base(self, name: str) -> None:
        """The model that peft is to load the saved adapters on."""
        self._peft.base_model_name_or_path = name

    @contextmanager
    def off(self) -> Iterator[None]:
        # peft's own switch also flips `requires_grad`, of which FSDP2 keeps a copy.
        for _, layer in self._layers.values():
            layer._disable_adapters = True
        try:
            yield
        finally:
            for _, layer in self._layers.values():
                layer._disable_adapters = False

    def merged(self, name: str, value: Callable[[str], Tensor]) -> tuple[str, Tensor]:
        """A frozen parameter under its plain name, plus its adapter, in float32 if it has one.

        `value` gives any parameter by name. The model is not touched, so nothing drifts.
        """
        plain, weight = _plain(name), value(name)
        if plain not in self._layers:
            return plain, weight
        path, layer = self._layers[plain]
        down, up = (value(f"{path}.lora_{part}.{_NAME}.weight") for part in "AB")
        if weight.dim() == 2:
            return plain, torch.addmm(weight.float(), up, down, alpha=self._scale)
        down = torch.unflatten(down, 0, (len(weight), -1))
        up = torch.unflatten(up, 1, (-1, len(weight))).permute(2, 0, 1)
        if getattr(layer.get_base_layer(), "is_transposed", False):
            up, down = down.mT, up.mT
        return plain, torch.baddbmm(weight.float(), up, down, alpha=self._scale)

    def save(self, directory: Path, factors: dict[str, Tensor]) -> None:
        self._peft.save_pretrained(str((directory / _FILE).parent))
        save_file({_peft_name(name): each for name, each in factors.items()}, directory / _FILE)

    def load(self, directory: Path, names: list[str]) -> dict[str, Tensor]:
        stored = load_file(directory / _FILE)
        return {name: stored[_peft_name(name)] for name in names}


def _peft_config(model: PreTrainedModel, config: LoraConfig) -> peft.LoraConfig:
    layers = models.layers(model)
    inside = {name: each for name, each in model.named_modules() if each in layers}
    linear = [
        name
        for path, layer in inside.items()
        for name, module in layer.named_modules(prefix=path)
        if isinstance(module, nn.Linear) and not _ROUTER.search(name)
        if config.experts or ".experts." not in name
    ]
    fused = [
        name
        for name, parameter in model.named_parameters()
        if config.experts and parameter.dim() == 3 and ".experts." in name
    ]
    if not linear:
        raise InputError(f"lora: '{model.config.model_type}' models have no linear layers to adapt")
    return peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,
        target_modules=linear,
        target_parameters=fused or None,
        task_type="CAUSAL_LM",
        base_model_name_or_path=model.name_or_path,
    )


def _weight_name(path: str, layer: LoraLayer) -> str:
    return _plain(f"{path}.{layer.parameter_name if isinstance(layer, ParamWrapper) else 'weight'}")


def _plain(name: str) -> str:
    return name.replace(".base_layer", "")


def _peft_name(name: str) -> str:
    return f"base_model.model.{name.removesuffix(f'.{_NAME}.weight')}.weight"
