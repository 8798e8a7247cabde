"""The conversations and threads that a pool holds for hosts.

A call carries only what is new, and tokens leave once, at the end. So a conversation's traffic is
in proportion to its length. What needs no answer rides on the next call.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from envfarm.cluster.links import PoolLost
from envfarm.episode import Segment
from envfarm.errors import BudgetSpent, PolicyDown, PolicyError
from envfarm.plugins import describe_crash
from envfarm.policy.protocol import Conversation, ModelConversation, Policy, Prompt, Reply
from envfarm.policy.responder import ChatRequest, Refusal, Response
from envfarm.policy.service import ServicePolicy
from envfarm.policy.threads import AgentPolicy, Draft, Thread
from envfarm.policy.window import NoRoom

T = TypeVar("T")


class Turn(NamedTuple):
    results: Sequence[str] | None
    """None asks for a summary."""
    restart: str | None = None
    prompt: Prompt | None = None
    """Until a turn has been answered."""


class Question(NamedTuple):
    request: ChatRequest
    number: int
    kept: int | None = None
    """The number of the last answer that the host has kept."""
    released: Sequence[str] = ()
    max_tokens: int | None = None
    """Until a question has been answered."""


class Answer(NamedTuple):
    response: Response
    whole: Reply
    tokens: int


@dataclass
class _Talk:
    held: Any
    expiry: asyncio.TimerHandle
    work: asyncio.Future[Any] | None = None
    draft: tuple[int, Draft] | None = None

    def keep(self, number: int | None) -> None:
        draft, self.draft = self.draft, None
        if draft and draft[0] == number:
            draft[1].keep()


class Talks:
    """One that its host has not renewed for `seconds` is dropped, as that host has died."""

    def __init__(self, policy: Policy, seconds: float) -> None:
        self.down: PolicyDown | None = None
        self._policy, self._seconds = policy, seconds
        self._service = policy if isinstance(policy, ServicePolicy) else None
        self._talks: dict[str, _Talk] = {}

    async def take_turn(self, key: str, turn: Turn) -> Reply:
        async def work(talk: _Talk) -> Reply:
            conversation: Conversation = talk.held
            if turn.restart is not None:
                cast(ModelConversation, conversation).restart(turn.restart)
            if turn.results is not None:
                return await conversation.reply(turn.results)
            if not isinstance(conversation, ModelConversation):
                raise NoRoom("this policy writes no summaries")
            return await conversation.summarise()

        begin = partial(self._policy.converse, turn.prompt) if turn.prompt else None
        return await self._run(key, work, begin)

    async def answer(self, key: str, question: Question) -> Answer:
        async def work(talk: _Talk) -> Answer:
            talk.keep(question.kept)
            for other in filter(None, map(self._talks.get, question.released)):
                other.held.release()
            draft = await cast(Thread, talk.held).answer(question.request)
            talk.draft = question.number, draft
            return Answer(draft.response, draft.whole, draft.tokens)

        def begin() -> Thread:
            return cast(AgentPolicy, self._policy).thread(question.max_tokens or 0)

        return await self._run(key, work, begin if question.max_tokens else None)

    def collect(self, kept: Mapping[str, int | None]) -> dict[str, list[Segment]]:
        """Ends these talks."""
        try:
            for key, number in kept.items():
                self._find(key).keep(number)
            return {key: self._find(key).held.segments() for key in kept}
        except Exception as error:
            raise self._for_a_host(error) from None
        finally:
            self.drop(kept)

    def renew(self, keys: Iterable[str]) -> None:
        for key in keys:
            if talk := self._talks.get(key):
                talk.expiry.cancel()
                talk.expiry = self._expire(key)

    def drop(self, keys: Iterable[str]) -> None:
        for key in keys:
            if talk := self._talks.pop(key, None):
                talk.expiry.cancel()
                if talk.work:
                    talk.work.cancel()
                if end := getattr(talk.held, "release", None) or getattr(talk.held, "close", None):
                    end()

    def close(self) -> None:
        self.down = self.down or PolicyDown("it is closed")
        self.drop(list(self._talks))

    async def _run(
        self, key: str, work: Callable[[_Talk], Awaitable[T]], begin: Callable[[], object] | None
    ) -> T:
        try:
            if begin and key not in self._talks and not self.down:
                self._talks[key] = _Talk(begin(), self._expire(key))
            talk = self._find(key)
            # Its host has given that call up, and the cancellation is still on its way.
            if talk.work:
                talk.work.cancel()
            task = asyncio.ensure_future(work(talk))
            talk.work = task
            try:
                await asyncio.wait([task])
            finally:
                task.cancel()
            if not task.cancelled():
                return task.result()
            self._find(key)
            raise PolicyError("the policy gave up a turn")
        except Exception as error:
            raise self._for_a_host(error) from None

    def _find(self, key: str) -> _Talk:
        if key not in self._talks:
            raise PoolLost(str(self.down or "it has dropped a conversation that was not renewed"))
        return self._talks[key]

    def _expire(self, key: str) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self._seconds, self.drop, [key])

    def _for_a_host(self, error: Exception) -> Exception:
        """Of a kind that rollouts tell apart. A policy's own kinds may not unpickle."""
        if isinstance(error, PolicyDown):
            self.down = self.down or PolicyDown(str(error))
            return PoolLost(str(error))
        if isinstance(error, Refusal):
            return Refusal(str(error), error.code, error.param, error.status)
        for kind in (PoolLost, BudgetSpent, NoRoom):
            if isinstance(error, kind):
                return kind(str(error))
        if self._service:
            self._service.check_access()
        if isinstance(error, PolicyError):
            return PolicyError(str(error))
        return PolicyError(f"the policy raised {describe_crash(error)}")


def without_files(prompt: Prompt) -> Prompt:
    """No policy in a pool may look at them, and hidden tests should travel no further."""
    task = prompt.task.model_copy(update={"workspace": {}, "tests": {}, "solution": {}})
    return replace(prompt, task=task)
