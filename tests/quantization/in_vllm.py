"""Run by vLLM's own Python: `in_vllm.py FOLDER...` saves what its loader makes of each model.

It has no CPU kernel for these experts or for NVFP4, so the choice of kernels is skipped. Its
config parser, model classes and weight loaders are the real ones. With 4-bit activations, one fused
layer is also run on its emulation of that kernel.
"""

import sys
from unittest.mock import MagicMock, patch

import torch
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.kernels.linear import EmulationNvFp4LinearKernel, NvFp4LinearLayerConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

PACKAGE = "vllm.model_executor.layers.quantization.compressed_tensors"
MOE = f"{PACKAGE}.compressed_tensors_moe.compressed_tensors_moe"

for choice in ("w8a8_fp8.select_fp8_moe_backend", "w4a4_nvfp4.select_nvfp4_moe_backend"):
    patch(f"{MOE}_{choice}", return_value=(MagicMock(), None)).start()
patch(
    f"{PACKAGE}.schemes.compressed_tensors_w4a4_nvfp4.init_nvfp4_linear_kernel",
    return_value=EmulationNvFp4LinearKernel(NvFp4LinearLayerConfig()),
).start()

for folder in sys.argv[1:]:
    arguments = EngineArgs(folder, dtype="bfloat16", enforce_eager=True, skip_tokenizer_init=True)
    config = arguments.create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        init_distributed_environment(1, 0, f"file://{folder}.rendezvous", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        model = initialize_model(config)
        for parameter in model.parameters():  # What no tensor of the checkpoint fills stays NaN.
            if parameter.is_floating_point():
                parameter.data.fill_(torch.nan)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    torch.save({name: each.data for name, each in model.named_parameters()}, f"{folder}.pt")
    if hasattr(layer := model.model.layers[0].self_attn.qkv_proj, "input_global_scale"):
        layer.quant_method.process_weights_after_loading(layer)
        inputs = torch.linspace(-2, 2, 5 * layer.input_size).cos().view(5, -1) * 1.5
        torch.save((inputs, layer.quant_method.apply(layer, inputs)), f"{folder}.qkv")
