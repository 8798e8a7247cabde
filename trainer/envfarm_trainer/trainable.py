"""A model fitted to the hardware, with its optimiser: what GRPO and mid-training both train.

Passes run in the config's dtype. The masters, which Adam updates, and their gradients are float32.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from envfarm.config.size import SizeConfig
from envfarm.errors import InputError, TrainerError
from envfarm_trainer import checkpoints, models
from envfarm_trainer.preflight import first_line
from envfarm_trainer.ranks import Ranks

if TYPE_CHECKING:
    from envfarm_trainer.lora import Adapters

_CPU = torch.device("cpu")


def join(config: SizeConfig) -> Ranks:
    device = models.prepare(config.device, config.threads)
    if config.ranks > 1:
        from envfarm_trainer.sharding import ShardedRanks

        return ShardedRanks(device)
    alone = Ranks()
    alone.device = device
    return alone


class Trainable:
    def __init__(
        self,
        name: str,
        tokenizer: PreTrainedTokenizerBase,
        config: SizeConfig,
        ranks: Ranks,
        seed: int,
        learning_rate: float,
        betas: tuple[float, float],
    ) -> None:
        models.check_trainable(name)
        self.tokenizer, self.ranks = tokenizer, ranks
        self._config, self._seed = config, seed
        self._dtype: torch.dtype = getattr(torch, config.dtype)
        self.model = ranks.blank(name, self._dtype)
        """Passes go through its own `forward`, which gathers shards and sets the precision."""
        self._adapters = self._adapt(self.model)
        ranks.fill(self.model, self._dtype, partial(self._source, name))
        if config.activation_checkpointing:
            _recompute_activations(self.model)
        # Kept, since FSDP2 and peft swap and reorder a model's parameters as it runs.
        self._parameters = dict(self.model.named_parameters())
        self._masters = self._make_masters(name)
        self.optimizer = torch.optim.Adam(self._masters.values(), learning_rate, betas, fused=True)
        torch.manual_seed(seed + ranks.rank)

    def clip(self, max_norm: float) -> float:
        """Returns the gradient's norm before clipping."""
        self._hand_over_gradient()
        norm = torch.nn.utils.clip_grad_norm_(self._masters.values(), max_norm)
        return self.ranks.whole(norm).item()

    def update(self) -> None:
        self._hand_over_gradient()
        # With no signal there are no gradients, and Adam leaves the weights and its state alone.
        self.optimizer.step()
        self._refresh()

    def forget_gradient(self) -> None:
        for name, master in self._masters.items():
            master.grad = self._parameters[name].grad = None

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """One at a time, whole and with adapters merged, as `named_parameters` of a plain model.

        What is trained comes in float32. Every rank must read it to the end.
        """
        # The first rank's `state_dict` lets go of gathered weights, so the others must too.
        self.ranks.release(self.model)
        for name in self._parameters:
            if not self._adapters:
                yield name, self._value(name)
            elif name not in self._masters:
                yield self._adapters.merged(name, self._value)

    def save_model(self, directory: Path) -> None:
        """The masters; or with adapters, the merged model in the config's dtype, and them."""
        dtype = self._dtype if self._adapters else torch.float32
        kept = {name for name, each in self._parameters.items() if each.dtype != self._dtype}
        weights = (
            (name, each if name in kept else each.to(dtype)) for name, each in self.weights()
        )
        factors = ((name, self._value(name).cpu()) for name in self._masters if self._adapters)
        if self.ranks.rank == 0:
            with writing(directory):
                checkpoints.write_model(directory, self.model, weights, dtype)
                self.tokenizer.save_pretrained(directory)
                if self._adapters:
                    self._adapters.save(directory, dict(factors))
        for _ in chain(weights, factors):  # The other ranks hand over their shards.
            pass

    def _adapt(self, model: PreTrainedModel) -> "Adapters | None":
        if self._config.lora is None:
            return None
        from envfarm_trainer.lora import Adapters

        return Adapters(model, self._config.lora, self._seed)

    def _source(self, name: str) -> PreTrainedModel:
        """On the host, with each weight as exact as it is stored here."""
        model = models.load_model(name, _CPU, self._dtype if self._config.lora else torch.float32)
        self._adapt(model)
        return model

    def _make_masters(self, name: str) -> dict[str, Tensor]:
        trained = {n: each for n, each in self._parameters.items() if each.requires_grad}
        rounded = [n for n, each in trained.items() if each.dtype != torch.float32]
        exact = self._source(name) if rounded and not self._adapters else self.model
        masters: dict[str, Tensor] = dict(trained)
        for n in rounded:
            masters[n] = exact.get_parameter(n).detach().to(self.ranks.device, torch.float32)
            trained[n].grad_dtype = torch.float32
        if self.ranks.count == 1 and self.ranks.device == _CPU:
            # A weight that is mapped from a file has any alignment, on which rounding can depend.
            for master in masters.values():
                master.data = master.data.clone()
        return masters

    def _value(self, name: str) -> Tensor:
        return self.ranks.whole(self._masters.get(name, self._parameters[name]))

    def _copies(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each master that the model has a rounded copy of, with that copy."""
        for name, master in self._masters.items():
            if (parameter := self._parameters[name]) is not master:
                yield master, parameter

    def _hand_over_gradient(self) -> None:
        for master, parameter in self._copies():
            master.grad = parameter.grad

    @torch.no_grad()
    def _refresh(self) -> None:
        self.ranks.release(self.model)
        for master, parameter in self._copies():
            parameter.copy_(master)


@contextmanager
def writing(directory: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise TrainerError(f"cannot write {directory}: {first_line(error)}") from None


def _recompute_activations(model: PreTrainedModel) -> None:
    """transformers does this only in training mode, which would bring dropout with it."""
    if not (layers := models.layers(model)):
        family = model.config.model_type
        raise InputError(f"activation_checkpointing: '{family}' models do not support it")
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
