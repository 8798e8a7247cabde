"""An agent program's thread on a `TokenSource`. It grows from the exact ids that were sampled."""

import logging
from dataclasses import replace
from functools import cache, partial
from random import Random

from envfarm.episode import Segment
from envfarm.policy.responder import ChatRequest
from envfarm.policy.threads import Draft
from envfarm_trainer.completion import Completion
from envfarm_trainer.conversation import TURN_TOKENS
from envfarm_trainer.prompting import prompt_for
from envfarm_trainer.serving.answering import answer
from envfarm_trainer.source import TokenSource
from envfarm_trainer.tape import Tape

_log = logging.getLogger("envfarm.recording")


class TokenThread:
    def __init__(self, source: TokenSource, max_tokens: int) -> None:
        self._source = source
        self._max_tokens = max_tokens
        self._tape = Tape()

    @property
    def tokens(self) -> int:
        return len(self._tape.token_ids)

    async def answer(self, request: ChatRequest) -> Draft:
        source, tape, decoding = self._source, self._tape, request.decoding
        limit = source.context_tokens(self._max_tokens)
        heard = await prompt_for(source, request, limit, tape.token_ids)
        room = min(limit - self.tokens - len(heard), source.sampling.turn_tokens or TURN_TOKENS)
        turn = Completion(
            context=tape.token_ids + heard,
            max_tokens=min(room, decoding.max_tokens or room),
            random=Random(decoding.seed),
            routed=tape.routed,
            rollout=self,
        )
        response = await answer(source, turn, _unconstrained(request))
        whole = response.reply
        _end_after(turn, whole.sampled_tokens, tape.routed)
        if turn.cut or not request.parallel:  # The response may leave out some of what it says.
            said = turn.token_ids[:-1] if turn.stopped else turn.token_ids
            read = await source.call(source.chat.read, said, bool(request.tools))
            whole = replace(read, sampled_tokens=whole.sampled_tokens)
        tokens = self.tokens + len(heard) + len(turn.token_ids)
        return Draft(response, whole, partial(tape.add, heard, turn), tokens)

    def segments(self) -> list[Segment]:
        return self._tape.segments(self._source)

    def release(self) -> None:
        self._source.release(self)


def _end_after(turn: Completion, count: int, routed: int) -> None:
    """An engine samples on past a stop string. What it adds is no part of the turn."""
    if excess := len(turn.token_ids) - count:
        rows = len(turn.context) + len(turn.token_ids) - 1 - routed
        del turn.routes[len(turn.routes) // rows * (rows - excess) :]
        del turn.token_ids[count:], turn.logprobs[count:], turn.versions[count:]
        turn.stopped = False


def _unconstrained(request: ChatRequest) -> ChatRequest:
    """The trainer could not reproduce the log-probs of tokens that a grammar chose among."""
    if request.required or request.schema is not None:
        _warn_once()
    return replace(request, required=(), schema=None)


@cache
def _warn_once() -> None:
    _log.warning("an agent's tool_choice and response_format are not enforced while it is recorded")
