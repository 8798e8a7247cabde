"""Sends each request to the current model or the candidate, and tells the trial how it went."""

import asyncio
import hashlib
import json
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile

from envfarm.policy.responder import ChatRequest, Listener, Piece, Refusal, Response, TextRequest
from envfarm.release.loaded import Loaded
from envfarm.release.trial import Timing, Trial

TEST_ROUTE = "candidate"

_MOST_MIRRORED = 4
_ANSWERS_KEPT = 200_000

_Request = ChatRequest | TextRequest


@dataclass
class Contest:
    candidate: Loaded
    trial: Trial
    share: float
    mirror: float
    askers: OrderedDict[str, int] = field(default_factory=OrderedDict)
    """Of the newest answers whose ratings count."""
    mirrored: set[asyncio.Task[None]] = field(default_factory=set)

    def user_of(self, request: _Request) -> int:
        return _hashed(self.candidate.id, request.origin.user or _opening(request))


class Traffic:
    def __init__(self, current: Loaded) -> None:
        self.current = current
        self.contest: Contest | None = None

    def hold(self, contest: Contest | None) -> None:
        """The requests under way end where they began, but for mirrored ones."""
        for task in self.contest.mirrored if self.contest else ():
            task.cancel()
        self.contest = contest

    def rated(self, answer: str, model: str, reward: float) -> None:
        if (contest := self.contest) and (user := contest.askers.get(answer)) is not None:
            contest.trial.rated(model == contest.candidate.id, user, reward)

    async def chat(self, request: _Request, listener: Listener | None = None) -> Response:
        if request.origin.model == TEST_ROUTE:
            return await self._test(request, listener)
        if not (contest := self.contest):
            return await self.current.answer(request, listener)
        user = contest.user_of(request)
        if user < contest.share * 2**64:
            return await self._try_the_candidate(contest, user, request, listener)
        response = await _Watched(contest, user, request, listener).answer(self.current)
        # Whole conversations, or only the current model would have their prefixes in its cache.
        if contest.mirror and _hashed(user, _opening(request)) < contest.mirror * 2**64:
            self._mirror(contest, user, request)
        return response

    complete = chat

    async def _test(self, request: _Request, listener: Listener | None) -> Response:
        if not (contest := self.contest):
            cause = "model: no candidate is on the test route now"
            raise Refusal(cause, "model_not_found", "model", status=404)
        if contest.share:  # Testers chose their side, so they say nothing about a random share.
            return await contest.candidate.answer(request, listener)
        watched = _Watched(contest, contest.user_of(request), request, listener)
        return await watched.answer(contest.candidate)

    async def _try_the_candidate(
        self, contest: Contest, user: int, request: _Request, listener: Listener | None
    ) -> Response:
        watched = _Watched(contest, user, request, listener)
        try:
            return await watched.answer(contest.candidate)
        except Exception as error:
            if listener and watched.pieces:
                raise
            refusal = error if isinstance(error, Refusal) else None
        response = await self.current.answer(request, listener)
        if refusal:  # So the request was not at fault.
            watched.failed(contest.candidate, refusal)
        return response

    def _mirror(self, contest: Contest, user: int, request: _Request) -> None:
        """Only what the current model has answered, so a refusal is the candidate's fault too."""

        async def copy() -> None:
            watched = _Watched(contest, user, request, None, is_shown=False)
            with suppress(Exception):
                try:
                    await watched.answer(contest.candidate)
                except Refusal as refusal:
                    watched.failed(contest.candidate, refusal)

        has_room = contest is self.contest and len(contest.mirrored) < _MOST_MIRRORED
        if has_room and not request.origin.choice:
            contest.mirrored.add(task := asyncio.create_task(copy()))
            task.add_done_callback(contest.mirrored.discard)


@dataclass
class _Watched:
    """One request. The choices of an answer are alike, so only the first is timed and counted."""

    contest: Contest
    user: int
    request: _Request
    listener: Listener | None
    is_shown: bool = True
    pieces: int = 0
    began: float = 0.0
    first_piece: float | None = None

    async def answer(self, model: Loaded) -> Response:
        self.began = time.perf_counter()
        try:
            response = await model.answer(self.request, self._hear)
        except asyncio.CancelledError:
            # It took at least this long. Left out, a model that clients give up on looks quick.
            self._timed(model, self.pieces)
            raise
        except Exception as error:
            if not isinstance(error, Refusal):
                self.failed(model, error)
            raise
        self._timed(model, response.reply.sampled_tokens)
        if self.is_shown:
            askers = self.contest.askers
            askers[self.request.origin.answer] = self.user
            if len(askers) > _ANSWERS_KEPT:
                askers.popitem(last=False)
        return response

    def failed(self, model: Loaded, error: Exception) -> None:
        if not self.request.origin.choice:
            # A refusal's message may quote the request, which must not reach the record.
            cause = f"refused: {error.code}" if isinstance(error, Refusal) else str(error)
            self.contest.trial.failed(model is self.contest.candidate, self.user, cause)

    def _hear(self, piece: Piece) -> None:
        self.first_piece = self.first_piece or time.perf_counter()
        self.pieces += 1
        if self.listener:
            self.listener(piece)

    def _timed(self, model: Loaded, tokens: int) -> None:
        if not self.request.origin.choice:
            now = time.perf_counter()
            first = self.first_piece or now
            pace = (now - first) / (tokens - 1) if self.first_piece and tokens > 1 else None
            timing = Timing(first - self.began, pace)
            self.contest.trial.answered(model is self.contest.candidate, self.user, timing)


def _opening(request: _Request) -> object:
    """What all turns of a conversation share. A bare completion stands alone."""
    if isinstance(request, TextRequest):
        return request.origin.answer
    return [*takewhile(lambda message: message["role"] != "assistant", request.messages)]


def _hashed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8])
