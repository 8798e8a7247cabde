"""Chooses the scales. compressed-tensors rounds and packs the weights, and describes the result."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import compressed_tensors
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, fake_quantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import Tensor

from envfarm_trainer.quantization.plan import Plan, is_experts, module_of

_FP8 = torch.float8_e4m3fn
_LARGEST_FP8_CODE, _LARGEST_FP4 = 0x7E, 6.0


def scheme_for(form: str, is_calibrated: bool) -> tuple[str, Any]:
    """The name of one of the library's presets, and its `QuantizationScheme`."""
    preset = "FP8_DYNAMIC" if form == "fp8" else "NVFP4" if is_calibrated else "NVFP4A16"
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.format = "float-quantized" if form == "fp8" else "nvfp4-pack-quantized"
    return preset, scheme


def describe(scheme: Any, plan: Plan) -> dict[str, Any]:
    """The `quantization_config` of config.json."""
    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=scheme.format,
        quantization_status="compressed",
        ignore=plan.ignored,
    )
    return {"version": compressed_tensors.__version__, **config.model_dump(mode="json")}


def global_scale(largest: Tensor) -> Tensor:
    """It takes the scale of a group that holds this value to the top of FP8's range."""
    scale: Tensor = generate_gparam(-largest.float(), largest.float())
    return scale


class Encoder:
    """Turns a layer's tensors, under the checkpoint's names, into what is stored."""

    def __init__(self, scheme: Any, plan: Plan, input_scales: Mapping[str, Tensor]) -> None:
        self._scheme, self._sources, self._input_scales = scheme, plan.sources, input_scales
        self._compressor = BaseCompressor.get_value_from_registry(scheme.format)

    def __call__(self, layer: dict[str, Tensor]) -> dict[str, Tensor]:
        stored = {key: each for key, each in layer.items() if key not in self._sources}
        # vLLM fuses q, k and v, or gate and up, under one global scale. All siblings share theirs.
        families: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key in layer.keys() - stored.keys():
            families[module_of(module_of(key))][key] = layer[key]
        for family in families.values():
            largest = torch.stack([each.abs().max() for each in family.values()]).max()
            for key, weight in family.items():
                stored |= self._encode(key, weight, largest)
        return stored

    def _encode(self, key: str, weight: Tensor, largest: Tensor) -> dict[str, Tensor]:
        source, rule = self._sources[key], self._scheme.weights
        if weight.ndim == 3:
            # transformers reads Granite's fused experts with no scale, and vLLM asks for one.
            top, ones = torch.finfo(_FP8).max, weight.new_ones(*weight.shape[:2], 1)
            return {source: weight.clamp(-top, top).to(_FP8), f"{source}_scale": ones}
        exact = weight.float()
        if rule.group_size:
            # transformers ignores an expert's global scale, so only 1 is right for it and for vLLM.
            shared = torch.ones(1) if is_experts(source) else global_scale(largest)
            state = {
                "weight_scale": _group_scales(exact, shared, rule),
                "weight_global_scale": shared,
            }
        else:
            # In the model's dtype, to which transformers casts them.
            ends = weight.aminmax(dim=1, keepdim=True)
            state = {"weight_scale": calculate_qparams(*ends, rule)[0]}
        if source in self._input_scales:
            state["input_global_scale"] = self._input_scales[source].clone()
        packed = self._compressor.compress({"weight": exact, **state}, self._scheme)
        return {f"{module_of(key)}.{part}": tensor for part, tensor in packed.items()}


def _group_scales(weight: Tensor, shared: Tensor, rule: Any) -> Tensor:
    """Of the two FP8 values around each group's ideal scale, the one that leaves less error.

    Under a global scale of 1 they lie far apart, and the nearer one can clip a third off a group.
    """
    groups = (len(weight), -1, rule.group_size)
    ideal = weight.reshape(groups).abs().amax(-1) * shared / _LARGEST_FP4
    nearest = ideal.clamp(max=torch.finfo(_FP8).max).to(_FP8)
    code_below = nearest.view(torch.uint8).int() - (nearest.float() > ideal).int()
    below, above = (
        code.clamp(1, _LARGEST_FP8_CODE).byte().view(_FP8).float()
        for code in (code_below, code_below + 1)
    )

    def error(scales: Tensor) -> Tensor:
        rounded: Tensor = fake_quantize(weight, scales, None, rule, shared)
        return (rounded - weight).square().reshape(groups).sum(-1)

    return torch.where(error(below) < error(above), below, above)
