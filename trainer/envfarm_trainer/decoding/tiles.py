"""Cuts a pass's attention into rectangles of queries and keys, each small enough to gather."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from envfarm_trainer.batches import micro_batches
from envfarm_trainer.decoding.pages import PAGE_TOKENS, pages_for
from envfarm_trainer.decoding.scheduler import Chunk

# What fits a CPU's cache, or enough to keep a GPU busy.
_CPU_TILE_BYTES, _GPU_TILE_BYTES = 4 << 20, 256 << 20
_TILE_QUERIES = 256


@dataclass(frozen=True)
class Layout:
    """What decides the tiles of a layer."""

    window: int | None
    key_bytes: int
    heads: int
    splits: bool
    """Whether a query's keys may be spread over several tiles."""
    dtype: torch.dtype
    device: torch.device

    @property
    def tile_bytes(self) -> int:
        return _CPU_TILE_BYTES if self.device.type == "cpu" else _GPU_TILE_BYTES


@dataclass(frozen=True)
class Tile:
    """Padding repeats a row's last query or key, so no slot is read that was never written."""

    rows: int
    queries: Tensor
    keys: Tensor
    mask: Tensor | None


@dataclass
class _Piece:
    """Queries at positions `start` to `end`, which see keys from position `first` on."""

    offset: int
    first: int
    start: int
    end: int
    pages: list[int]


def send(indices: ArrayLike, device: torch.device) -> Tensor:
    return torch.from_numpy(np.asarray(indices, np.int64)).to(device, non_blocking=True)


def cut(chunks: Sequence[Chunk], layout: Layout) -> tuple[list[Tile], list[Tile]]:
    """The tiles that hold all their queries' keys, and those that hold a part of them.

    The latter read a prompt that decoding turns share once for all of them, not once for each.
    """
    pieces = list(_pieces(chunks, layout.window))
    decoding = [piece for piece in pieces if piece.end - piece.start == 1]
    shared = list(_take_shared(decoding, layout)) if layout.splits else []
    if not shared:
        return list(_tiles(pieces, layout)), []
    whole = _tiles([piece for piece in pieces if not piece.first], layout)
    return list(whole), [*shared, *_tiles([piece for piece in pieces if piece.first], layout)]


def _pieces(chunks: Sequence[Chunk], window: int | None) -> Iterator[_Piece]:
    offset = 0
    for chunk in chunks:
        for start in range(chunk.start, chunk.end, _TILE_QUERIES):
            first = max(start - window + 1, 0) if window else 0
            end = min(start + _TILE_QUERIES, chunk.end)
            yield _Piece(offset, first, start, end, chunk.pages)
            offset += end - start


def _take_shared(pieces: list[_Piece], layout: Layout) -> Iterator[Tile]:
    """Walks the tree of their pages, and moves `first` past each run that is worth a tile."""
    worthwhile = layout.tile_bytes // 4 // layout.key_bytes
    branches = [pieces]
    while branches:
        branch = branches.pop()
        if sum(piece.start - piece.first for piece in branch[1:]) < max(worthwhile, 1):
            continue
        paths = [piece.pages[: piece.start // PAGE_TOKENS] for piece in branch]
        common = _common_start(paths)
        run = common[branch[0].first // PAGE_TOKENS :]
        if run and (len(branch) - 1) * len(run) * PAGE_TOKENS >= worthwhile:
            keys = np.array(run)[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)
            queries = send([piece.offset for piece in branch], layout.device)
            yield Tile(1, queries, send(keys.ravel(), layout.device), None)
            for piece in branch:
                piece.first = len(common) * PAGE_TOKENS
        forks = defaultdict(list)
        for piece, path in zip(branch, paths, strict=True):
            if len(path) > len(common):
                forks[path[len(common)]].append(piece)
        branches += forks.values()


def _common_start(paths: list[list[int]]) -> list[int]:
    """A page has one page before it, so paths that have parted never meet again."""
    low, high = min(paths), max(paths)
    places = range(min(len(low), len(high)))
    return low[: bisect(places, False, key=lambda place: low[place] != high[place])]


def _tiles(pieces: list[_Piece], layout: Layout) -> Iterator[Tile]:
    """Pieces of like size go together, so that little of a tile is padding."""

    def size(piece: _Piece) -> int:
        return 1 << (piece.end - piece.start - 1).bit_length()

    for queries, alike in groupby(sorted(pieces, key=size), key=size):
        keys = layout.tile_bytes // (layout.key_bytes + 4 * layout.heads * queries)
        for rows in micro_batches(alike, lambda piece: piece.end - piece.first, keys):
            yield _tile(rows, layout)


def _tile(pieces: list[_Piece], layout: Layout) -> Tile:
    spans = np.array([(piece.offset, piece.first, piece.start, piece.end) for piece in pieces])
    offset, first, start, end = spans.T[:, :, None]
    asking = np.minimum(start + np.arange((end - start).max()), end - 1)
    seen = first + np.arange((end - first).max())
    pages: list[int] = []
    bases = []
    for piece in pieces:
        bases.append([len(pages) - piece.first // PAGE_TOKENS])
        pages += piece.pages[piece.first // PAGE_TOKENS : pages_for(piece.end)]
    slots = (np.array(pages)[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel()
    keys = slots[np.minimum(seen, end - 1) + np.array(bases) * PAGE_TOKENS]
    device = layout.device
    mask = _mask(send(asking, device)[:, None, :, None], send(seen, device)[:, None, None], layout)
    queries = (asking - start + offset).ravel()
    return Tile(len(pieces), send(queries, device), send(keys.ravel(), device), mask)


def _mask(asking: Tensor, seen: Tensor, layout: Layout) -> Tensor:
    hidden = seen > asking
    if layout.window:
        hidden |= seen <= asking - layout.window
    return hidden.to(layout.dtype).mul_(torch.finfo(layout.dtype).min)
