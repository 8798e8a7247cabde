"""Static batches on transformers' own cache, for models whose state is more than keys and values.

Each turn reads its whole context again, and one that arrives waits until the batch has ended.
"""

from collections.abc import Hashable, Sequence
from typing import cast

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from envfarm_trainer.batches import pad
from envfarm_trainer.completion import Completion
from envfarm_trainer.routers import Routers


class PaddedDecoder:
    def __init__(self, model: PreTrainedModel, routers: Routers, prefill_tokens: int) -> None:
        self._model, self._routers = model, routers
        self.prefill_tokens = prefill_tokens
        self._batch: _Batch | None = None

    def release(self, rollout: Hashable) -> None:
        """Nothing is kept between turns."""

    def forget(self) -> None:
        self._batch = None

    def advance(self, turns: Sequence[Completion]) -> tuple[list[Completion], Tensor]:
        if self._batch and (staying := [turn for turn in self._batch.turns if turn in turns]):
            self._batch.keep(staying)
        else:
            self._batch = _Batch(self._model, turns)
        batch = self._batch
        with self._routers.recording() as chosen:
            logits = batch.forward(self.prefill_tokens)
        if chosen:
            batch.record(torch.stack(chosen, dim=1))
        return (batch.turns, logits) if batch.prefilled else ([], logits[:0])


class _Batch:
    """Rows padded on the left, so that all of them end in the same column."""

    def __init__(self, model: PreTrainedModel, turns: Sequence[Completion]) -> None:
        rows = [torch.tensor(turn.context + turn.token_ids) for turn in turns]
        self._model = model
        self.turns = list(turns)
        self._ids = pad(rows, side="left").to(model.device)
        self._real = pad([row >= 0 for row in rows], side="left").to(model.device)
        self._cache = DynamicCache(config=model.config)
        self._fed = 0

    @property
    def prefilled(self) -> bool:
        return self._fed == self._ids.shape[1]

    def keep(self, turns: list[Completion]) -> None:
        """Drops the other rows, so that a finished one costs nothing."""
        if len(turns) == len(self.turns):
            return
        rows = self._ids.new_tensor([self.turns.index(turn) for turn in turns])
        self._cache.reorder_cache(cast(torch.LongTensor, rows))
        self._ids, self._real = self._ids[rows], self._real[rows]
        self.turns = turns

    def forward(self, tokens: int) -> Tensor:
        """Feeds the next columns, and returns the logits of the last one."""
        if self.prefilled:
            sampled = self._ids.new_tensor([turn.token_ids[-1:] for turn in self.turns])
            self._ids = torch.cat([self._ids, sampled], dim=1)
            self._real = torch.cat([self._real, sampled >= 0], dim=1)
        start, columns = self._fed, max(tokens // len(self._ids), 1)
        self._fed = min(start + columns, self._ids.shape[1])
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
        for turn, row, length in zip(self.turns, routes, lengths, strict=True):
            if (new := length - turn.routed) > 0:
                turn.routes += row[-new:].tobytes()
                turn.routed = length
