"""The decode loop: a batch of completions advances by one forward pass a step."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from transformers import DynamicCache, GradientCheckpointingLayer, PreTrainedModel

from envfarm.config import Sampling
from envfarm_trainer import models, weights
from envfarm_trainer.batches import pad
from envfarm_trainer.chat import ChatFormat
from envfarm_trainer.completion import Completion
from envfarm_trainer.routers import Routers

# Prefill goes in pieces, which bounds both its memory and the wait of a cancellation.
_PREFILL_TOKENS = 2048


class Engine:
    """A model with its chat format. Apart from `shut_down`, use it from one thread only."""

    def __init__(self, name: str, sampling: Sampling) -> None:
        device = models.prepare(sampling.device, sampling.threads)
        self._tokenizer = models.load_tokenizer(name)
        self.chat = ChatFormat(self._tokenizer, name, sampling)
        self._model = models.load_model(
            name, device, "auto" if device.type == "cuda" else torch.float32
        )
        self._routers = Routers(self._model)
        self._temperature = sampling.temperature
        ends = self._model.generation_config.eos_token_id
        self._stops = {*self.chat.stops, *(ends if isinstance(ends, list) else [ends])}
        self._batch: _Batch | None = None
        self._version = 0
        self.routed_layers = len(self._routers)
        self._shut_down = False
        for module in self._model.modules():
            if isinstance(module, GradientCheckpointingLayer):  # The base of every decoder layer.
                module.register_forward_pre_hook(self._refuse_after_shut_down)

    def shut_down(self) -> None:
        """Ends a running step at its next layer, as Python aborts if it exits during one."""
        self._shut_down = True

    def _refuse_after_shut_down(self, *_: object) -> None:
        if self._shut_down:
            raise RuntimeError("the engine is shut down")

    def context_tokens(self, at_most: int) -> int:
        return models.context_tokens(self._model, at_most)

    def load_weights(self, store: Path, version: int) -> None:
        weights.load(self._model, store, version)
        self._version = version
        self.forget()

    def forget(self) -> None:
        """Drops the KV cache. The next step builds one from its completions' tokens."""
        self._batch = None

    @torch.inference_mode()
    def step(self, completions: Sequence[Completion]) -> None:
        """Until `forget`, each step takes the completions of the last one, or fewer of them."""
        batch = self._batch = self._batch or _Batch(self._model, completions)
        batch.keep(completions)
        with self._routers.recording() as chosen:
            logits = batch.forward()
        if chosen:
            batch.record(torch.stack(chosen, dim=1))
        if batch.prefilled:
            batch.append(self._sample(logits, completions))

    def _sample(self, logits: Tensor, completions: Sequence[Completion]) -> Tensor:
        logprobs = (logits.float() / self._temperature).log_softmax(-1)
        if logprobs.isnan().any():
            raise FloatingPointError("the model's logits are not finite")
        # One draw a token from the row's own generator: its neighbours cannot change what it gets.
        cumulative = logprobs.double().exp().cumsum(-1)
        draws = cumulative.new_tensor([[each.random.random()] for each in completions])
        tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)
        sampled = zip(tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist(), strict=True)
        for completion, (token, logprob) in zip(completions, sampled, strict=True):
            completion.token_ids.append(token)
            completion.logprobs.append(logprob)
            completion.versions.append(self._version)
            completion.stopped = token in self._stops
        return tokens


class _Batch:
    """Rows padded on the left, so that all of them end in the same column."""

    def __init__(self, model: PreTrainedModel, completions: Sequence[Completion]) -> None:
        rows = [torch.tensor(each.context + each.token_ids) for each in completions]
        self._model = model
        self._completions = list(completions)
        self._ids = pad(rows, side="left").to(model.device)
        self._real = pad([row >= 0 for row in rows], side="left").to(model.device)
        self._cache = DynamicCache(config=model.config)
        self._fed = 0

    @property
    def prefilled(self) -> bool:
        return self._fed == self._ids.shape[1]

    def keep(self, completions: Sequence[Completion]) -> None:
        """Drops the other rows, so that a finished one costs nothing."""
        if len(completions) == len(self._completions):
            return
        rows = self._ids.new_tensor([self._completions.index(each) for each in completions])
        self._cache.reorder_cache(cast(torch.LongTensor, rows))
        self._ids, self._real = self._ids[rows], self._real[rows]
        self._completions = list(completions)

    def forward(self) -> Tensor:
        """Feeds the next columns, and returns the logits of the last one."""
        start = self._fed
        self._fed = min(start + max(_PREFILL_TOKENS // len(self._ids), 1), self._ids.shape[1])
        real = self._real[:, : self._fed]
        logits: Tensor = self._model(
            input_ids=self._ids[:, start : self._fed],
            attention_mask=real,
            position_ids=(real.cumsum(1)[:, start:] - 1).clamp(min=0),
            cache=self._cache,
            use_cache=True,
            logits_to_keep=1,
        ).logits
        return logits[:, -1]

    def record(self, chosen: Tensor) -> None:
        """A token keeps the routes of its first pass, which is the one that gave a log-prob."""
        routes = torch.unflatten(chosen, 0, (len(self._ids), -1)).cpu().numpy().astype("<i2")
        lengths = self._real[:, : self._fed].sum(1).tolist()
        for completion, row, length in zip(self._completions, routes, lengths, strict=True):
            if (new := length - completion.routed) > 0:
                completion.routes += row[-new:].tobytes()
                completion.routed = length

    def append(self, tokens: Tensor) -> None:
        self._ids = torch.cat([self._ids, tokens], dim=1)
        self._real = torch.cat([self._real, torch.ones_like(tokens, dtype=torch.bool)], dim=1)
