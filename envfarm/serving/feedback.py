"""`POST /v1/feedback`, and the responder that remembers the answers that it can be about."""

import time
from collections import OrderedDict
from dataclasses import replace
from random import Random
from typing import TypeVar

from pydantic import ConfigDict, Field, ValidationError

from envfarm.config.realtime import FEEDBACK_SECONDS, Rating, RealtimeConfig
from envfarm.inputs import explain
from envfarm.policy.responder import (
    ChatRequest,
    Completer,
    Listener,
    Refusal,
    Response,
    TextRequest,
)
from envfarm.serving.answers import Json
from envfarm.serving.bodies import MAX_CHOICES
from envfarm.serving.feedback_log import Entry, Key
from envfarm.serving.feedback_writer import FeedbackWriter
from envfarm.serving.lineup import Lineup
from envfarm.serving.messages import Shape

Request = TypeVar("Request", ChatRequest, TextRequest)

_MOST_REMEMBERED = 200_000
_FADE = 1 - 1 / 1000


class _Body(Shape):
    model_config = ConfigDict(extra="forbid")

    id: str = Field(max_length=256)
    choice: int = Field(default=0, ge=0, lt=MAX_CHOICES)
    rating: Rating


class Coverage:
    """The share of the last thousand or so suggestions that were rated."""

    def __init__(self) -> None:
        self._shown = self._rated = 0.0

    def add(self, shown: int = 0, rated: int = 0) -> None:
        self._shown = self._shown * _FADE**shown + shown
        self._rated = self._rated * _FADE**shown + rated

    @property
    def share(self) -> float:
        return self._rated / self._shown if self._shown else 1.0


class Feedback:
    """Memory holds no text and no tokens. Only a writer is given those."""

    def __init__(
        self,
        inner: Completer,
        lineup: Lineup,
        config: RealtimeConfig | None,
        writer: FeedbackWriter | None,
    ) -> None:
        self._inner, self._lineup, self._config, self._writer = inner, lineup, config, writer
        self._seconds = config.feedback_seconds if config else FEEDBACK_SECONDS
        self._recent = OrderedDict[Key, Entry]()
        self._coverage, self._random = Coverage(), Random(0)

    async def chat(self, request: ChatRequest, listener: Listener | None = None) -> Response:
        return self._note(request, await self._inner.chat(self._asking(request), listener))

    async def complete(self, request: TextRequest, listener: Listener | None = None) -> Response:
        return self._note(request, await self._inner.complete(self._asking(request), listener))

    async def rate(self, data: bytes) -> Json:
        """The first rating stands. Sending it again is harmless, as clients retry."""
        body = _parse(data)
        entry = await self._find(key := (body.id, body.choice))
        if entry.rating is None:
            entry.rating = body.rating
            if not entry.is_silent:
                self._coverage.add(rated=1)
                self._lineup.rated(body.id, entry.model, float(body.rating in ("accept", "up")))
        elif entry.rating != body.rating:
            cause = f"this choice is already rated '{entry.rating}'"
            raise Refusal(cause, "already_rated", "rating", status=409)
        is_recorded = bool(self._writer and await self._writer.rate(key, body.rating))
        return {"object": "feedback", **body.model_dump(), "recorded": is_recorded}

    def _asking(self, request: Request) -> Request:
        if not (self._writer and request.decoding.store):
            return request
        return replace(request, decoding=replace(request.decoding, with_segment=True))

    def _note(self, request: ChatRequest | TextRequest, response: Response) -> Response:
        key = request.origin.answer, request.origin.choice
        is_empty = response.finish == "stop" and not response.reply.text
        model = response.model or self._lineup.names()[0]
        entry = Entry(model, time.time() + self._seconds, is_silent=is_empty and bool(self._config))
        self._remember(key, entry)
        if self._writer and request.decoding.store:
            self._writer.add(key, entry, response.segment)
        if not entry.is_silent:
            self._coverage.add(shown=1)
        elif self._config and self._random.random() < self._coverage.share:
            # Nobody rates it, and a gate that saw only suggestions would favour the quieter model.
            # One that saw all silence and few ratings would find every model near the break-even.
            self._lineup.rated(key[0], model, self._config.rewards.break_even)
        return response

    def _remember(self, key: Key, entry: Entry) -> Entry:
        recent, now = self._recent, time.time()
        while len(recent) >= _MOST_REMEMBERED or (recent and next(iter(recent.values())).due < now):
            recent.popitem(last=False)
        return recent.setdefault(key, entry)

    async def _find(self, key: Key) -> Entry:
        entry = self._recent.get(key)
        if not entry and self._writer and (stored := await self._writer.find(key)):
            entry = self._remember(key, stored)
        if not entry or entry.due <= time.time():
            cause = f"no such answer and choice has ended in the last {self._seconds:g} seconds"
            raise Refusal(f"id: {cause}", "unknown_answer", "id", status=404)
        return entry


def _parse(data: bytes) -> _Body:
    try:
        return _Body.model_validate_json(data)
    except ValidationError as error:
        if not error.errors()[0]["loc"]:
            raise Refusal("the body should be a JSON object", "invalid_json") from None
        param, _, cause = explain(_Body, error).partition(": ")
        raise Refusal(f"{param[:80]}: {cause[:200]}", "invalid_value", param[:80]) from None
