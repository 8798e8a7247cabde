"""The model that GRPO trains, with its reference and its checkpoints."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from envfarm.policy.learning import TrainerSetup
from envfarm_trainer import checkpoints, models
from envfarm_trainer.trainable import Trainable, join, writing


class Trainee(Trainable):
    def __init__(self, setup: TrainerSetup) -> None:
        config, ranks = setup.config, join(setup.config)
        if setup.checkpoint:
            checkpoints.verify(setup.checkpoint, config.lora, ranks)
        # Adapters go on from the model that they were made for, not from the merged one.
        name = str(setup.checkpoint) if setup.checkpoint and not config.lora else setup.model
        tokenizer = models.load_tokenizer(setup.model)
        super().__init__(
            name, tokenizer, config, ranks, setup.seed, config.learning_rate, betas=(0.9, 0.99)
        )
        if self._adapters and setup.model_name:
            self._adapters.name_base(setup.model_name)
        self._reference = self.model
        if config.kl_penalty and not config.lora:
            self._reference = ranks.blank(setup.model, self._dtype).requires_grad_(False)
            source = partial(models.load_model, setup.model, torch.device("cpu"), self._dtype)
            ranks.fill(self._reference, self._dtype, source)
        if setup.checkpoint:
            self._restore(setup.checkpoint)

    @contextmanager
    def reference(self) -> Iterator[PreTrainedModel]:
        """The model as the run began. Only with a KL penalty, or with adapters."""
        assert self._adapters or self._reference is not self.model
        with self._adapters.off() if self._adapters else nullcontext():
            yield self._reference

    def save(self, directory: Path) -> None:
        self.save_model(directory)
        state = self._state()
        if self.ranks.rank == 0:
            with writing(directory):
                checkpoints.write_state(directory, state, self._config.lora)
        for _ in state:  # The other ranks hand over their shards.
            pass

    def _state(self) -> Iterator[tuple[str, Tensor]]:
        own = [(f"random/{name}", each.get_state()) for name, each in self._generators().items()]
        yield from self.ranks.gather(own)
        for name, master in self._masters.items():
            for kind, tensor in sorted(self.optimizer.state.get(master, {}).items()):
                yield f"{kind}/{name}", self.ranks.whole(tensor)

    @torch.no_grad()
    def _restore(self, directory: Path) -> None:
        if self._adapters:
            for name, factor in self._adapters.load(directory, list(self._masters)).items():
                self._masters[name].copy_(self.ranks.part(factor, self._masters[name]))
            self._refresh()
        generators = self._generators()
        for key, tensor in checkpoints.read_state(directory):
            kind, _, name = key.partition("/")
            if kind == "step":
                step = tensor.to(self.ranks.device, copy=True)
                self.optimizer.state[self._masters[name]][kind] = step
            elif kind != "random":
                master = self._masters[name]
                self.optimizer.state[master][kind] = self.ranks.part(tensor, master)
            elif name in generators:
                generators[name].set_state(tensor.clone())

    def _generators(self) -> dict[str, torch.Generator]:
        found = {f"{self.ranks.rank}": torch.default_generator}
        if (device := self.model.device).type == "cuda":
            found[f"{self.ranks.rank}.cuda"] = torch.cuda.default_generators[device.index]
        return found
