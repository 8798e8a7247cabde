"""Several ranks, each with a part of every weight (FSDP2)."""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel

from envfarm.errors import InputError
from envfarm_trainer import models, torchrun
from envfarm_trainer.ranks import Ranks

T = TypeVar("T")

# The others wait this long while the first reads or writes a model. A death is noticed at once.
_PATIENCE = timedelta(hours=2)


class ShardedRanks(Ranks):
    def __init__(self, first_device: torch.device) -> None:
        self.rank, self.count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.device = self._own_device(first_device)
        if not dist.is_initialized():
            dist.init_process_group(
                "gloo" if self.device.type == "cpu" else "cpu:gloo,cuda:nccl",
                store=self._store(),
                rank=self.rank,
                world_size=self.count,
                timeout=_PATIENCE,
            )
        self._mesh = init_device_mesh(self.device.type, (self.count,))

    def gather(self, items: list[T]) -> list[T]:
        everyones: list[Any] = [None] * self.count
        dist.all_gather_object(everyones, items)
        return list(chain.from_iterable(everyones))

    def whole(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def part(self, whole: Tensor, like: Tensor) -> Tensor:
        if not isinstance(like, DTensor):
            return super().part(whole, like)
        shard = distribute_tensor(whole, self._mesh, like.placements, src_data_rank=None)
        return shard.clone()

    def blank(self, name: str, dtype: torch.dtype) -> PreTrainedModel:
        return models.load_model(name, torch.device("meta"), dtype)

    def fill(
        self, blank: PreTrainedModel, dtype: torch.dtype, source: Callable[[], nn.Module]
    ) -> None:
        """A device holds one whole layer at a time. What is trained is stored in float32."""
        values = _tensors(source()) if self.rank == 0 else {}
        empty = {tensor: name for name, tensor in _tensors(blank).items()}
        # A few routers stay in float32 whatever the rest is in.
        exact = [
            module
            for module in blank.modules()
            if not any(module.children())
            and {each.dtype for each in module.parameters()} == {torch.float32} != {dtype}
        ]
        for block in (*exact, *models.layers(blank), blank):
            for tensor in chain(block.parameters(), block.buffers()):
                if tensor.is_meta:
                    self._receive(tensor, values.pop(empty.pop(tensor), None))
            self._wrap(block, torch.float32 if block in exact else dtype)

    def _receive(self, tensor: Tensor, value: Tensor | None) -> None:
        dtype = torch.float32 if tensor.requires_grad else tensor.dtype
        filled = torch.empty(tensor.shape, dtype=dtype, device=self.device)
        if value is not None:
            filled.copy_(value.detach())
        dist.broadcast(filled.detach(), 0)
        if isinstance(tensor, nn.Parameter):
            filled = nn.Parameter(filled, tensor.requires_grad)
        # In place, so that tied weights stay tied.
        torch.utils.swap_tensors(tensor, filled)  # type: ignore[no-untyped-call]

    def _wrap(self, block: nn.Module, dtype: torch.dtype) -> None:
        own = [
            name
            for name, each in block.named_parameters()
            if each.requires_grad and not isinstance(each, DTensor)
        ]
        precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        sharded = fully_shard(block, mesh=self._mesh, mp_policy=precision)
        # The losses divide by the whole step's size, so the ranks' gradients are added up.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        if isinstance(block, PreTrainedModel):
            # The head's gradient is summed over chunks of logits before FSDP2 sees it.
            block.register_forward_pre_hook(partial(_sum_in_float32, own))

    def release(self, model: nn.Module) -> None:
        """A pass with no gradient leaves some weights gathered, which an update would outdate."""
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _store(self) -> Store:
        if file := torchrun.meeting_place():
            return FileStore(str(file), self.count)
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        # With a socket of its own making, the store would listen on every interface.
        listener = int(os.environ[torchrun.LISTENER]) if self.rank == 0 else None
        return TCPStore(
            host, port, self.count, self.rank == 0, _PATIENCE, master_listen_fd=listener
        )

    def _own_device(self, first: torch.device) -> torch.device:
        if first.type == "cpu":
            return first
        start, found = first.index or 0, torch.cuda.device_count()
        place, on_this_host = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
        if start + on_this_host > found:
            raise InputError(
                f"ranks = {self.count} needs the devices cuda:{start} to"
                f" cuda:{start + on_this_host - 1}, but torch finds {found} CUDA devices"
            )
        torch.cuda.set_device(start + place)
        return torch.device("cuda", start + place)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(chain(model.named_parameters(), model.named_buffers()))


def _sum_in_float32(names: list[str], model: nn.Module, _: object) -> None:
    for name in names:
        model.get_parameter(name).grad_dtype = torch.float32
