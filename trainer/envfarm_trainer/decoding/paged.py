"""Continuous batching over a paged KV cache, which rollouts share and keep between their turns."""

import logging
from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import accumulate
from random import Random

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from envfarm_trainer.completion import Completion
from envfarm_trainer.decoding.attention import IMPLEMENTATION, Pass
from envfarm_trainer.decoding.pages import PAGE_TOKENS
from envfarm_trainer.decoding.scheduler import Chunk, Scheduler
from envfarm_trainer.decoding.store import Store
from envfarm_trainer.decoding.tiles import send
from envfarm_trainer.routers import Routers

_log = logging.getLogger("envfarm.sampler")


class PagedDecoder:
    """It takes the model over: until `detach`, only this decoder can run it."""

    def __init__(
        self, model: PreTrainedModel, routers: Routers, prefill_tokens: int, cache_bytes: int
    ) -> None:
        self._model, self._routers, self._device = model, routers, model.device
        self.prefill_tokens = prefill_tokens
        self._cache_bytes = cache_bytes
        self._own_attention = str(model.config._attn_implementation)
        self._warned = False
        self._scheduler: Scheduler | None = None
        self._store = Store()
        self._routes = np.empty(0, "<i2")
        """The experts that each slot's token went through."""
        model.set_attn_implementation(IMPLEMENTATION)

    def detach(self) -> None:
        self._model.set_attn_implementation(self._own_attention)

    def release(self, rollout: Hashable) -> None:
        if self._scheduler:
            self._scheduler.release(rollout)

    def forget(self) -> None:
        self._scheduler, self._store = None, Store()

    def advance(self, turns: Sequence[Completion]) -> tuple[list[Completion], Tensor]:
        self._scheduler = self._scheduler or Scheduler(self._bound, self.prefill_tokens)
        chunks = self._scheduler.plan(turns)
        self._grow(self._scheduler.pages.extent)
        logits = self._forward(chunks)
        ready = [chunk for chunk in chunks if chunk.last]
        for chunk in ready if self._routers else ():
            if not chunk.guessed:
                self._record_routes(chunk)
        return [chunk.turn for chunk in ready], logits

    def confirm(self, turn: Completion) -> None:
        """For a turn with a guess, `advance` gives more logits: a row after each of its tokens.

        Call this once the turn has its tokens. It drops what was wrong, and records the routes.
        """
        assert self._scheduler
        right = self._scheduler.confirm(turn)
        if self._routers:
            self._record_routes(right)

    def _record_routes(self, chunk: Chunk) -> None:
        # A token keeps the routes of the pass that led to a log-prob, even if it is read again.
        chunk.turn.routes += self._routes.take(chunk.slots(chunk.turn.routed), 0).tobytes()
        chunk.turn.routed = chunk.end

    @cached_property
    def _bound(self) -> int:
        """In pages. A pass of one token shows what a token takes."""
        self._forward([Chunk(Completion([0], 1, Random(0)), [0], 0, 1, [0], last=True)])
        return self._cache_bytes // (self._store.token_bytes * PAGE_TOKENS)

    def _grow(self, pages: int) -> None:
        """Each growth is a copy, so it leaves room for more."""
        if pages * PAGE_TOKENS <= self._store.slots:
            return
        beyond = pages > self._bound
        pages = pages + pages // 8 if beyond else min(2 * pages, self._bound)
        self._store.slots = pages * PAGE_TOKENS
        if beyond and not self._warned:
            self._warned = True
            _log.warning(
                "a context needs more than sampling.cache_mib (%d), so the cache grows to hold it",
                self._cache_bytes >> 20,
            )

    def _forward(self, chunks: list[Chunk]) -> Tensor:
        step = Pass(chunks, self._store, self._own_attention, self._device)
        ids = send([token for chunk in chunks for token in chunk.tokens], self._device)[None]
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        ends = zip(accumulate(len(chunk.tokens) for chunk in chunks), chunks, strict=True)
        last = [at for end, c in ends if c.last for at in range(end - 1 - c.guessed, end)]
        with self._routers.recording() as chosen:
            logits: Tensor = self._model(
                input_ids=ids,
                position_ids=send(positions, self._device)[None],
                # With no mask, transformers would wait for the device to look for packed rows.
                attention_mask=torch.ones_like(ids, dtype=torch.bool),
                use_cache=False,
                logits_to_keep=send(last, self._device),
                paged=step,
            ).logits
        if chosen:
            self._keep_routes(step.slots, torch.stack(chosen, dim=1))
        return logits[0]

    def _keep_routes(self, where: list[int], routes: Tensor) -> None:
        if len(self._routes) < self._store.slots:
            self._routes = np.resize(self._routes, (self._store.slots, *routes.shape[1:]))
        self._routes[where] = routes.cpu().numpy()
