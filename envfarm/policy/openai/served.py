"""The model behind the policy: what all episodes learn of it, and who is blamed for a refusal."""

import logging
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from itertools import count
from typing import Self

from envfarm.config import Sampling
from envfarm.errors import InputError, ModelError, PolicyError
from envfarm.policy.openai.answer import Answer, read_answer, read_unparsed
from envfarm.policy.openai.client import Client
from envfarm.policy.openai.dialect import Request
from envfarm.policy.openai.endpoint import GaveUp, Rejected
from envfarm.policy.openai.meter import Meter
from envfarm.policy.openai.wire import estimate_tokens
from envfarm.policy.service import Spending
from envfarm.policy.window import NoRoom

_log = logging.getLogger(__name__)

UNKNOWN_TOKENS = 10**9
# Far more than a token-level policy gets by default, as a reasoning model needs it.
_TURN_TOKENS = 16_384
_FEWEST_TOKENS = 256
# A key such as "ollama" is a word too, and hiding it in a call would change what the call does.
_SHORTEST_SECRET = 12


class Unanswered(PolicyError):
    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


class ServedModel:
    def __init__(self, name: str, sampling: Sampling) -> None:
        self.client = Client(name, sampling.api)
        self.meter = Meter(sampling.api)
        self.turn_tokens = sampling.turn_tokens or _TURN_TOKENS
        self.reply_tokens = self.context_tokens = UNKNOWN_TOKENS
        """The server's limits, which are known only once it has refused a request."""
        self.bad_setting: InputError | None = None
        self._name = name
        self._temperature = sampling.temperature
        # Nine letters and digits, as Mistral's models take no other form.
        self._spare_ids = (f"c{number:08}" for number in count())
        self._warned: set[str] = set()

    async def ask(self, request: Request, used: int, room: Callable[[], int]) -> Answer:
        """`used` is the prompt's size. `room` is asked again after each limit that is learned."""
        asked = min(room(), self.reply_tokens)
        while True:
            try:
                return await self._ask_once(request, used, asked)
            except Rejected as rejection:
                self._learn_from(rejection, asked)
                allowed = min(room(), self.reply_tokens)
                if allowed >= asked and (allowed := asked // 2) < _FEWEST_TOKENS:
                    raise NoRoom(str(rejection)) from None
                asked = allowed
            except ModelError as error:
                status = error.status if isinstance(error, GaveUp) else None
                raise Unanswered(str(error), status) from None

    def apart(self) -> Self:
        """With the same client and meter, but what it learns of the server's limits is its own."""
        return copy(self)

    def warn_once(self, message: str, detail: object = "") -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s%s", message, f": {detail}" if detail else "")

    async def _ask_once(self, request: Request, used: int, asked: int) -> Answer:
        request = request | {"max_tokens": asked, "temperature": self._temperature}
        async with self.meter.allowing(Spending(prompt_tokens=used, completion_tokens=asked)):
            try:
                answer = read_answer(await self.client.send(request), self._spare_ids, self.redact)
            except Rejected as rejection:
                if rejection.complaint.unparsed is None:
                    raise
                self.warn_once("a reply that the server cannot parse is a bad call", rejection)
                answer = read_unparsed(rejection.complaint, self.client.address.redact)
            return self._counted(answer, used)

    def _counted(self, answer: Answer, used: int) -> Answer:
        """A server that reports no tokens must not switch the budget off."""
        sampled, is_estimate = answer.reply.sampled_tokens, not answer.prompt_tokens
        if is_estimate:
            sampled = sampled or estimate_tokens(answer.message)
        self.meter.add(
            Spending(
                prompt_tokens=answer.prompt_tokens or used,
                cached_tokens=answer.cached_tokens,
                completion_tokens=sampled,
                estimated=is_estimate,
            )
        )
        return replace(answer, reply=replace(answer.reply, sampled_tokens=sampled))

    def _learn_from(self, rejection: Rejected, asked: int) -> None:
        """Raises unless it may help to ask for a shorter reply."""
        complaint = rejection.complaint
        if cap := complaint.reply_tokens(asked):
            self.reply_tokens = min(self.reply_tokens, cap)
            return
        if not complaint.is_about_the_text:
            raise self._failure(rejection) from None
        if (tokens := complaint.context_tokens) and tokens < self.context_tokens:
            self.context_tokens = tokens
            _log.info("the server's context holds %d tokens", tokens)
        if not complaint.too_long:
            self.warn_once("a prompt that the server will not take is a full context", rejection)
        if complaint.filtered or not complaint.counts_the_reply:
            raise NoRoom(str(rejection)) from None

    def _failure(self, rejection: Rejected) -> PolicyError:
        # These may be about one task's text, and a refusal comes back sooner than a completion.
        if rejection.complaint.status not in (400, 422):
            is_lost = rejection.complaint.status in (404, 405, *range(300, 400))
            advice = "; check the model's name, and that the base URL is whole, as in .../v1"
            message = f"policy openai:{self._name}: {rejection}{advice * is_lost}"
            self.bad_setting = InputError(message)
        return Unanswered(str(rejection), rejection.complaint.status)

    def redact(self, text: str) -> str:
        return self.client.address.redact(text, _SHORTEST_SECRET)
