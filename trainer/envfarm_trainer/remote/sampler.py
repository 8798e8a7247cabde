"""Samples a turn on a pool of engines, in as many pieces as updates and faults make of it."""

import asyncio
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from envfarm import yielding
from envfarm.config import Sampling
from envfarm.errors import PolicyError
from envfarm.policy.openai.waiting import backoff
from envfarm_trainer.completion import Completion
from envfarm_trainer.preflight import first_line
from envfarm_trainer.remote.dialect import Ask, Sample
from envfarm_trainer.remote.faults import Busy, Fault
from envfarm_trainer.remote.member import Member, State
from envfarm_trainer.remote.pool import Pool
from envfarm_trainer.thread import WorkerThread

if TYPE_CHECKING:
    from envfarm_trainer.remote.model import Model

P = ParamSpec("P")
T = TypeVar("T")

_LONGEST_WAIT_SECONDS = 120.0
# Pieces grow from the first size to the second: an early first token, and then few requests.
_PIECE_TOKENS = (2, 32)


class RemoteSampler:
    embedded = False

    def __init__(
        self, pool: Pool, model: "Model", thread: WorkerThread, sampling: Sampling
    ) -> None:
        self.pool = pool
        self.sampling = sampling
        self.chat = model.chat
        self.routed_layers = len(model.routing.routed_layers) if model.routing else 0
        self.vocabulary = model.vocabulary
        self._model = model
        self._thread = thread
        self._hold = yielding.hold()

    def context_tokens(self, at_most: int) -> int:
        return min(self.pool.board.context_tokens or at_most, at_most)

    def release(self, rollout: Hashable) -> None:
        self.pool.release(rollout)

    async def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return await self._thread.run(function, *args, **kwargs)
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise PolicyError(f"the tokenizer failed: {cause}") from error

    async def complete(self, completion: Completion) -> None:
        failures = losses = 0
        shunned: Member | None = None
        while not completion.done:
            ask = self._ask(completion)
            home = await self._home_of(completion.rollout, shunned)
            version = self.pool.board.version
            try:
                sample = await home.sample(ask)
                if sample and not sample.token_ids and home.serves:
                    raise Fault(f"{home.url} aborted a request")
            except Fault as fault:
                failures += 1
                # One fault is no reason to leave a warm cache.
                shunned = home if failures > 1 else None
                await self._wait_after(fault, failures)
                continue
            if sample and sample.token_ids:
                self._extend(completion, ask, sample, version)
            elif home.state is not State.UP:
                losses += 1
                # The turn itself may be what brings engines down, and with them all other turns.
                if losses > self.sampling.engine.retries + len(self.pool.members):
                    raise PolicyError(f"{home.fault} (a turn lost its engine {losses} times)")

    async def _home_of(self, rollout: Hashable, shunned: Member | None) -> Member:
        """A run yields between pieces. To cancel one would favour those that stop early."""
        while True:
            await self._hold.lifted()
            home = await self.pool.home_of(rollout, shunned)
            if not self._hold.is_on:
                return home

    def _ask(self, completion: Completion) -> Ask:
        room, temperature = (
            completion.max_tokens - len(completion.token_ids),
            completion.temperature,
        )
        if completion.in_pieces or self._hold.is_possible:
            room = min(room, max(len(completion.token_ids), _PIECE_TOKENS[0]), _PIECE_TOKENS[1])
        return Ask(
            prompt=completion.context + completion.token_ids,
            max_tokens=room,
            temperature=self.sampling.temperature if temperature is None else temperature,
            top_p=completion.top_p,
            seed=completion.random.getrandbits(31),
            vocabulary=self._model.vocabulary,
            stops=self._model.stops,
            routing=self._model.routing,
            routed=completion.routed,
        )

    def _extend(self, completion: Completion, ask: Ask, sample: Sample, version: int) -> None:
        completion.token_ids += sample.token_ids
        completion.logprobs += sample.logprobs
        completion.versions += [version] * len(sample.token_ids)
        completion.stopped = sample.token_ids[-1] in ask.stops
        if sample.routes:
            completion.routes += sample.routes
            completion.routed = len(ask.prompt) + len(sample.token_ids) - 1
        if completion.on_tokens:
            completion.on_tokens()

    async def _wait_after(self, fault: Fault, failures: int) -> None:
        if failures > self.sampling.engine.retries:
            tries = f" (tried {failures} times)" if failures > 1 else ""
            raise PolicyError(f"{fault}{tries}") from None
        asked = fault.wait if isinstance(fault, Busy) else None
        await asyncio.sleep(max(min(asked or 0, _LONGEST_WAIT_SECONDS), backoff(failures)))
