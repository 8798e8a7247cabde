"""What the engines' APIs have in common."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from envfarm.policy.openai.waiting import backoff
from envfarm_trainer.remote.faults import Busy, Cut, Fault, Garbled, Mismatch, Unfit
from envfarm_trainer.remote.link import SMALL_REPLY_BYTES, Link

P = ParamSpec("P")
T = TypeVar("T")

# Sent with each request, as a server may have defaults of its own for what is left out.
UNSHAPED = {
    "n": 1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
}

# vLLM sends -9999 for NaN. A token that was really sampled is never near this.
_LEAST_LOGPROB = -1000.0
_ROUNDING = 1e-3
# Its log-probs, and its routes, which vLLM sends even when they are not wanted.
_BYTES_PER_TOKEN = 8192
_BYTES_PER_EXPERT = 12
_CONTROL_RETRIES = 3


@dataclass(frozen=True)
class Routing:
    """An engine reports a row for every layer, even for a dense one."""

    all_layers: int
    routed_layers: list[int]
    top_k: int
    experts: int


@dataclass(frozen=True)
class Ask:
    prompt: list[int]
    max_tokens: int
    temperature: float
    seed: int
    vocabulary: int
    stops: frozenset[int] = frozenset()
    """With none, not even the model's EOS ends the reply."""
    routing: Routing | None = None
    routed: int = 0
    """How many leading tokens need no routes."""
    alternatives: int = 0
    top_p: float = 1.0

    @property
    def max_bytes(self) -> int:
        size = SMALL_REPLY_BYTES + self.max_tokens * _BYTES_PER_TOKEN
        if routing := self.routing:
            rows = len(self.prompt) + self.max_tokens - self.routed
            size += rows * routing.all_layers * routing.top_k * _BYTES_PER_EXPERT
        return size


@dataclass
class Sample:
    token_ids: list[int]
    logprobs: list[float]
    aborted: bool
    labels: set[str]
    """Of the weights that the engine says it used."""
    likeliest: list[float]
    """The log-probs of the best alternatives for the first token."""
    experts: NDArray[Any] | None
    """As the engine sent them."""
    routes: bytes = b""
    """Packed as in `Routes`."""


@dataclass(frozen=True)
class Facts:
    model: str
    """What the engine was launched with."""
    context_tokens: int


class Wire(BaseModel):
    model_config = ConfigDict(strict=True, val_json_bytes="base64")


class Span(Wire):
    version: str


class _Outcome(Wire):
    success: bool = True
    message: str = ""


class Dialect(ABC):
    """An engine keeps a label for its weights, which a restart resets."""

    HEALTH: ClassVar[str]
    MAX_TEMPERATURE: ClassVar[float]
    FOR_ROUTES: ClassVar[str] = "launch it with --enable-return-routed-experts"
    FOR_LOGPROBS: ClassVar[str]
    FOR_UPDATES: ClassVar[str]

    def __init__(self, link: Link) -> None:
        self.link = link

    @abstractmethod
    async def facts(self) -> Facts: ...

    @abstractmethod
    async def label(self) -> str: ...

    @abstractmethod
    async def pause(self) -> None:
        """Requests in flight return with the tokens that they have."""

    @abstractmethod
    async def load(self, folder: Path, label: str) -> None: ...

    @abstractmethod
    async def resume(self) -> None: ...

    @abstractmethod
    async def _generate(self, ask: Ask, salt: str) -> Sample: ...

    async def ping(self) -> None:
        # What the page says is no matter, and a server that has no such page is alive too.
        with suppress(Garbled, Unfit):
            await patiently(self.link.get, self.HEALTH, Wire, "it has no health check")

    async def sample(self, ask: Ask, salt: str) -> Sample:
        """Requests share the engine's prefix cache only if they have the same `salt`."""
        sample = await self._generate(ask, salt)
        if problem := self._problem(ask, sample):
            raise Garbled(self.link.say(f"sent {problem}"))
        if not all(logprob > _LEAST_LOGPROB for logprob in sample.logprobs):
            raise Mismatch(self.link.say("writes garbage: its log-probs are not finite"))
        if ask.routing and sample.token_ids:
            self._pack_routes(ask, ask.routing, sample)
        return sample

    async def _command(self, path: str, **body: object) -> None:
        outcome = await patiently(self.link.post, path, body, _Outcome, self.FOR_UPDATES)
        if not outcome.success:
            raise Fault(self.link.say(f"failed at {path}: {outcome.message or 'no reason given'}"))

    def _problem(self, ask: Ask, sample: Sample) -> str | None:
        tokens, logprobs = sample.token_ids, sample.logprobs
        if len(tokens) > ask.max_tokens or not (tokens or sample.aborted):
            return f"{len(tokens)} tokens, when it was asked for 1 to {ask.max_tokens}"
        if len(logprobs) != len(tokens):
            return f"{len(logprobs)} log-probs for {len(tokens)} tokens"
        if not all(0 <= token < ask.vocabulary for token in tokens):
            return "a token that the model does not have; does it serve another model?"
        if not ask.stops.isdisjoint(tokens[:-1]):
            return "tokens after a stop token"
        if any(logprob > _ROUNDING for logprob in logprobs):
            return f"log-probs above 0; {self.FOR_LOGPROBS}"
        return None

    def _pack_routes(self, ask: Ask, routing: Routing, sample: Sample) -> None:
        rows = len(ask.prompt) + len(sample.token_ids) - 1 - ask.routed
        shape = (rows, routing.all_layers, routing.top_k)
        experts = sample.experts
        if experts is None or experts.shape not in (shape, (np.prod(shape),)):
            if sample.aborted:
                # The request that goes on brings the rows. One token less makes sure there is one.
                del sample.token_ids[-1], sample.logprobs[-1]
                return
            if experts is None:
                cause = f"no routed experts; {self.FOR_ROUTES}, or set train.router_replay = false"
            else:
                cause = f"routed experts of shape {experts.shape}, and not {shape}"
            raise Garbled(self.link.say(f"sent {cause}"))
        chosen = experts.reshape(shape)[:, routing.routed_layers]
        ranked = np.sort(chosen, axis=-1)
        # A row that the engine never filled in is all zeros.
        repeated = (ranked[..., 1:] == ranked[..., :-1]).any()
        if repeated or chosen.min() < 0 or chosen.max() >= routing.experts:
            raise Garbled(self.link.say("sent routed experts that no router can have chosen"))
        sample.routes = chosen.astype("<i2").tobytes()


async def patiently(call: Callable[P, Awaitable[T]], *args: P.args, **kwargs: P.kwargs) -> T:
    """For a request that is safe to repeat, and that no other engine could take."""
    for failures in range(1, _CONTROL_RETRIES + 1):
        try:
            return await call(*args, **kwargs)
        except (Busy, Cut):
            await asyncio.sleep(backoff(failures))
    return await call(*args, **kwargs)
