"""Attention over the paged cache, plugged into a model through transformers' `AttentionInterface`.

The model sees all chunks as one row, with no padding. Each layer stores that row's keys and values,
gathers each chunk's context back out, and hands it to the model's own attention function.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from envfarm_trainer.batches import micro_batches
from envfarm_trainer.decoding.pages import PAGE_TOKENS, pages_for
from envfarm_trainer.decoding.scheduler import Chunk

IMPLEMENTATION = "envfarm_paged"

# Contexts are gathered a few at a time: what fits a CPU's cache, or enough to keep a GPU busy.
_CPU_TILE_BYTES, _GPU_TILE_BYTES = 4 << 20, 256 << 20
_TILE_QUERIES = 256

Indices = NDArray[np.int64]


def slots(pages: list[int], start: int, end: int) -> Indices:
    """Where the tokens at these positions lie in the store."""
    first = np.array(pages[start // PAGE_TOKENS : pages_for(end)])[:, None] * PAGE_TOKENS
    every: Indices = (first + np.arange(PAGE_TOKENS)).ravel()
    return every[start % PAGE_TOKENS :][: end - start]


class Store:
    """Keys and values as `[slots, heads, width]`. Their shapes are learnt from the first pass."""

    def __init__(self) -> None:
        self.slots = PAGE_TOKENS
        self._tensors: dict[tuple[nn.Module, str], Tensor] = {}

    @property
    def token_bytes(self) -> int:
        return sum(tensor[0].nbytes for tensor in self._tensors.values())

    def write(self, layer: nn.Module, kind: str, where: Tensor, states: Tensor) -> Tensor:
        """Takes `[1, heads, tokens, width]`, and returns all that the layer has of that kind."""
        rows = states[0].transpose(0, 1)
        tensor = self._tensors.get((layer, kind), rows[:0])
        if len(tensor) < self.slots:
            old, tensor = tensor, rows.new_empty(self.slots, *rows.shape[1:])
            tensor[: len(old)] = old
            self._tensors[layer, kind] = tensor
        return tensor.index_copy_(0, where, rows)


class _Piece(NamedTuple):
    """Queries at positions `start` to `end`, which see keys from position `first` on."""

    offset: int
    first: int
    start: int
    end: int
    pages: list[int]


@dataclass(frozen=True)
class _Tile:
    """Pieces as a rectangle. Padding repeats a row's last query or key, so all of it is finite."""

    queries: Tensor
    keys: Tensor
    mask: Tensor
    rows: int


class Pass:
    """One forward pass. What it works out for one layer serves all with the same window."""

    def __init__(self, chunks: Sequence[Chunk], store: Store, own: str, device: torch.device):
        self._chunks, self._store, self._own, self._device = chunks, store, own, device
        self.slots = np.array(
            [
                chunk.pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
                for chunk in chunks
                for position in range(chunk.start, chunk.end)
            ]
        )
        self._slots = self.send(self.slots)
        self._tiles: dict[int | None, list[_Tile]] = {}

    def send(self, indices: Indices | list[int]) -> Tensor:
        tensor = torch.from_numpy(np.asarray(indices, np.int64))
        return tensor.to(self._device, non_blocking=True)

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        **options: Any,
    ) -> Tensor:
        keys = self._store.write(layer, "keys", self._slots, key)
        values = self._store.write(layer, "values", self._slots, value)
        if window not in self._tiles:
            groups = self._group(window, keys[0].nbytes + values[0].nbytes, query.shape[1])
            self._tiles[window] = [self._tile(group, window, query.dtype) for group in groups]
        eager = sys.modules[type(layer).__module__].eager_attention_forward
        attention = ALL_ATTENTION_FUNCTIONS.get_interface(self._own, eager)
        queries = query[0].transpose(0, 1)
        output = queries.new_empty(*queries.shape[:2], values.shape[2])
        for tile in self._tiles[window]:
            gathered = (
                source.index_select(0, index).view(tile.rows, -1, *source.shape[1:]).transpose(1, 2)
                for source, index in (
                    (queries, tile.queries),
                    (keys, tile.keys),
                    (values, tile.keys),
                )
            )
            result, _ = attention(layer, *gathered, tile.mask, **options)
            output.index_copy_(0, tile.queries, result.flatten(0, 1))
        return output[None]

    def _pieces(self, window: int | None) -> Iterator[_Piece]:
        offsets = accumulate((len(chunk.tokens) for chunk in self._chunks), initial=0)
        for chunk, offset in zip(self._chunks, offsets, strict=False):
            for start in range(chunk.start, chunk.end, _TILE_QUERIES):
                first = max(start - window + 1, 0) if window else 0
                end = min(start + _TILE_QUERIES, chunk.end)
                yield _Piece(offset + start - chunk.start, first, start, end, chunk.pages)

    def _group(self, window: int | None, key_bytes: int, heads: int) -> Iterator[list[_Piece]]:
        """Pieces of like size go together, so that little of a tile is padding."""

        def size(piece: _Piece) -> int:
            return 1 << (piece.end - piece.start - 1).bit_length()

        budget = _CPU_TILE_BYTES if self._device.type == "cpu" else _GPU_TILE_BYTES
        for queries, pieces in groupby(sorted(self._pieces(window), key=size), key=size):
            keys = budget // (key_bytes + 4 * heads * queries)
            yield from micro_batches(pieces, lambda piece: piece.end - piece.first, keys)

    def _tile(self, pieces: list[_Piece], window: int | None, dtype: torch.dtype) -> _Tile:
        offset, first, start, end = np.array([piece[:4] for piece in pieces]).T[:, :, None]
        asking = np.minimum(start + np.arange((end - start).max()), end - 1)
        seen = first + np.arange((end - first).max())
        table = np.zeros((len(pieces), pages_for(end.max())), np.int64)
        for row, piece in zip(table, pieces, strict=True):
            pages = piece.pages[: len(row)]
            row[: len(pages)] = pages
        page, within = np.divmod(np.minimum(seen, end - 1), PAGE_TOKENS)
        keys = np.take_along_axis(table, page, 1) * PAGE_TOKENS + within
        now, then = self.send(asking)[:, None, :, None], self.send(seen)[:, None, None]
        hidden = (then > now) | (then <= now - window) if window else then > now
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
        queries = (asking - start + offset).ravel()
        return _Tile(self.send(queries), self.send(keys.ravel()), mask, len(pieces))


def _attend(*arguments: Any, paged: Pass, **options: Any) -> tuple[Tensor, None]:
    return paged.attend(*arguments, **options), None


def _window(local_size: int | None = None, **_: Any) -> int | None:
    """Stands in for a mask, so each layer is told the window that the model would mask it with."""
    return local_size


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _window)
