"""Attention over the paged cache, plugged into a model through transformers' `AttentionInterface`.

The model sees all chunks as one row, with no padding. Each layer stores that row's keys and values,
gathers each chunk's context back out, and hands it to the model's own attention function.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from envfarm_trainer.decoding.scheduler import Chunk
from envfarm_trainer.decoding.store import Store
from envfarm_trainer.decoding.tiles import Layout, Tile, cut, send

IMPLEMENTATION = "envfarm_paged"


class Pass:
    """One forward pass. The tiles that it cuts for one layer serve all layers of that layout."""

    def __init__(self, chunks: Sequence[Chunk], store: Store, own: str, device: torch.device):
        self._chunks, self._store, self._own, self._device = chunks, store, own, device
        self.slots = [slot for chunk in chunks for slot in chunk.slots(chunk.start)]
        self._slots = send(self.slots, device)
        self._tiles: dict[Layout, tuple[list[Tile], list[Tile]]] = {}

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        **options: Any,
    ) -> Tensor:
        queries = query[0]
        keys = self._store.write(layer, "keys", self._slots, key)
        values = self._store.write(layer, "values", self._slots, value)
        # Only `sdpa` is known to be a plain softmax. Eager functions add sinks, or cap the scores.
        splits = self._own == "sdpa" and not window
        key_bytes = (keys.nbytes + values.nbytes) // keys.shape[1]
        layout = Layout(window, key_bytes, len(queries), splits, query.dtype, self._device)
        if layout not in self._tiles:
            self._tiles[layout] = cut(self._chunks, layout)
        whole, parts = self._tiles[layout]
        if parts:
            output = _attend_in_parts(queries, keys, values, parts, options["scaling"])
        else:
            output = queries.new_empty(len(self.slots), len(queries), values.shape[2])
        eager = sys.modules[type(layer).__module__].eager_attention_forward
        attention = ALL_ATTENTION_FUNCTIONS.get_interface(self._own, eager)
        for tile in whole:
            seen = (_gather(each, tile.keys, tile.rows).transpose(0, 1) for each in (keys, values))
            asking = _gather(queries, tile.queries, tile.rows).transpose(0, 1)
            result, _ = attention(layer, asking, *seen, tile.mask, **options)
            output.index_copy_(0, tile.queries, result.flatten(0, 1))
        return output[None]


def _gather(source: Tensor, index: Tensor, rows: int) -> Tensor:
    """From `[heads, tokens, ...]` to `[heads, rows, tokens of a row, ...]`."""
    return source.index_select(1, index).view(len(source), rows, -1, *source.shape[2:])


def _attend_in_parts(
    queries: Tensor, keys: Tensor, values: Tensor, tiles: list[Tile], scaling: float
) -> Tensor:
    """A softmax over several tiles: each result is weighed by the log-sum-exp of its scores."""
    grouped = (queries.float() * scaling).view(len(keys), -1, *queries.shape[1:]).transpose(1, 2)
    # For each query, the result so far and then its log-sum-exp.
    state = grouped.new_zeros(*grouped.shape[:3], values.shape[2] + 1)
    state[..., -1] = -torch.inf
    for tile in tiles:
        asking, before = (_gather(each, tile.queries, tile.rows) for each in (grouped, state))
        scores = asking.flatten(2, 3) @ _gather(keys, tile.keys, tile.rows).float().mT
        if tile.mask is not None:
            scores += tile.mask[:, 0]
        result, weight = torch.split(before.flatten(2, 3), values.shape[2], -1)
        top = torch.maximum(scores.amax(-1, keepdim=True), weight)
        shares, kept = scores.sub_(top).exp_(), (weight - top).exp_()
        total = shares.sum(-1, keepdim=True) + kept
        result = shares @ _gather(values, tile.keys, tile.rows).float() + kept * result
        after = torch.cat([result / total, top + total.log()], -1).view(before.shape)
        state.index_copy_(1, tile.queries, after.flatten(1, 2))
    return state[..., :-1].transpose(0, 1).flatten(1, 2).to(queries.dtype)


def _attend(*arguments: Any, paged: Pass, **options: Any) -> tuple[Tensor, None]:
    return paged.attend(*arguments, **options), None


def _window(local_size: int | None = None, **_: Any) -> int | None:
    """Stands in for a mask, so each layer is told the window that the model would mask it with."""
    return local_size


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _window)
