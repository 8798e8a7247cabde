"""A model behind `envfarm serve`. Each request brings its whole history."""

import hashlib
import json
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from random import Random
from typing import Self

from envfarm.episode import Segment
from envfarm.errors import InputError, PolicyError
from envfarm.policy.responder import (
    ChatRequest,
    Decoding,
    Listener,
    Message,
    Refusal,
    Response,
    TextRequest,
)
from envfarm.policy.threads import checked, context_full
from envfarm_trainer.completion import Completion
from envfarm_trainer.prompting import prompt_for
from envfarm_trainer.serving import answering, constraints
from envfarm_trainer.source import TokenSource
from envfarm_trainer.tape import Tape

_log = logging.getLogger("envfarm.serving")

_LONGEST_CONTEXT = 1 << 24
# Their cache is kept for a next turn, unless the memory is needed.
_CONVERSATIONS_KEPT = 256
_QUIET_SECONDS = 10.0


class ModelResponder:
    def __init__(self, source: TokenSource) -> None:
        self._source = source
        self._limit = source.context_tokens(_LONGEST_CONTEXT)
        self._resting: dict[bytes, object] = {}
        """By the digest of its last request, the name that a conversation has in the source."""
        self._quiet_until = 0.0

    @classmethod
    async def open(cls, source: TokenSource) -> Self:
        try:
            await answering.speller_of(source)
        except PolicyError as error:
            raise InputError(f"this model's tokens cannot be streamed: {error}") from None
        return cls(source)

    async def chat(self, request: ChatRequest, listener: Listener | None = None) -> Response:
        source, messages = self._source, request.messages
        constraint = constraints.of(request, source)
        context = await prompt_for(source, request, self._limit)
        if constraint:
            context += await source.call(self._encode, constraint.opening, is_whole=False)
        said = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        before = _digest(messages[: said[-1]]) if said else b""
        with self._turn(context, request.decoding, listener, before, _digest(messages)) as turn:
            if constraint:
                return await constraint.answer(source, turn, request.decoding, listener)
            return await self._answer(turn, request, listener)

    async def complete(self, request: TextRequest, listener: Listener | None = None) -> Response:
        if isinstance(prompt := request.prompt, str):
            prompt = await self._source.call(self._encode, checked(prompt, self._limit), True)
        with self._turn([*prompt], request.decoding, listener, b"", _digest(prompt)) as turn:
            return await self._answer(turn, request, listener)

    async def _answer(
        self, turn: Completion, request: ChatRequest | TextRequest, listener: Listener | None
    ) -> Response:
        response = await answering.answer(self._source, turn, request, listener)
        # Answers that share a seed share their draws, so together they follow no distribution.
        if request.decoding.with_segment and request.decoding.seed is None:
            return replace(response, segment=self._segment(turn, response.reply.sampled_tokens))
        return response

    def _segment(self, turn: Completion, count: int) -> Segment | None:
        """Up to a stop string. None unless its log-probs are those that it was sampled by."""
        source = self._source
        temperature = source.sampling.temperature if turn.temperature is None else turn.temperature
        # An engine may give log-probs from before the temperature.
        if not temperature or turn.top_p < 1 or not (source.embedded or temperature == 1):
            return None
        tape = Tape()
        tape.add(turn.context, turn)
        tape.cut(len(turn.context) + count)
        return tape.segments(source)[0].model_copy(update={"temperature": temperature})

    def _encode(self, text: str, is_whole: bool) -> list[int]:
        ids: list[int] = self._source.chat.tokenizer.encode(text, add_special_tokens=is_whole)
        return ids

    @contextmanager
    def _turn(
        self,
        context: list[int],
        decoding: Decoding,
        listener: Listener | None,
        before: bytes,
        after: bytes,
    ) -> Iterator[Completion]:
        source = self._source
        if (room := self._limit - len(context)) < 1:
            raise context_full(self._limit, len(context))
        # One such token would fail the whole batch, or have an engine left out.
        if not (context and min(context) >= 0 and max(context) < source.vocabulary):
            cause = f"should have token ids from 0 to {source.vocabulary - 1}, and at least one"
            raise Refusal(f"prompt: {cause}", "invalid_value", "prompt")
        turn = Completion(
            context,
            min(room, decoding.max_tokens or source.sampling.turn_tokens or room),
            Random(decoding.seed),
            rollout=self._resting.pop(before, None) or object(),
            urgent=True,
            # Each piece has a seed of its own, so a stream and its twin must be cut alike.
            in_pieces=bool(listener or decoding.stop) or decoding.seed is not None,
        )
        try:
            yield turn
        except PolicyError as error:
            self._report(error)
            raise
        finally:
            self._rest(after, turn.rollout)

    def _rest(self, digest: bytes, rollout: object) -> None:
        if digest in self._resting:
            self._source.release(self._resting.pop(digest))
        elif len(self._resting) >= _CONVERSATIONS_KEPT:
            self._source.release(self._resting.pop(next(iter(self._resting))))
        self._resting[digest] = rollout

    def _report(self, error: PolicyError) -> None:
        """The client is not told the cause. In an outage, every request has the same."""
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
            _log.warning("a request failed: %s", error)


def _digest(parts: Sequence[Message] | Sequence[int]) -> bytes:
    return hashlib.sha256(json.dumps(parts).encode()).digest()
