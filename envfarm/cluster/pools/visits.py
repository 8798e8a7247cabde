"""One rollout's conversation or threads, as its host sees them. `talks.py` is the other end."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from envfarm.cluster.calls import ActorLost, call
from envfarm.cluster.links import PoolLost
from envfarm.cluster.pools.talks import Answer, Question, Turn, without_files
from envfarm.episode import Segment
from envfarm.errors import InputError
from envfarm.policy.protocol import Conversation, Prompt, Reply
from envfarm.policy.responder import ChatRequest
from envfarm.policy.threads import Draft, Thread
from envfarm.task import Task


@dataclass(frozen=True)
class PoolHandle:
    name: str
    actor: Any


class Line:
    """One group's way to its pool."""

    def __init__(self, pool: PoolHandle) -> None:
        self.pool = pool
        self.keys: set[str] = set()
        """Of the talks that the pool holds for it."""
        self._faults: asyncio.Queue[Exception] = asyncio.Queue()

    async def ask(self, method: str, *args: object) -> Any:
        """A fault that is no episode's goes to `watch`, and the caller waits to be cancelled."""
        try:
            return await call(getattr(self.pool.actor, method).remote(*args))
        except (ActorLost, PoolLost) as loss:
            self._faults.put_nowait(PoolLost(f"pool {self.pool.name} is lost: {loss}"))
        except InputError as error:
            self._faults.put_nowait(error)
        return await asyncio.Future()

    async def watch(self) -> NoReturn:
        raise await self._faults.get()


class Lent:
    """The controller checks tasks against a pool's policy, and opens and closes it."""

    def check(self, task: Task) -> None:
        pass

    async def open(self) -> None:
        pass

    async def close(self) -> None:
        pass


class _Talk:
    def __init__(self, line: Line, key: str) -> None:
        self.line, self.key = line, key
        self.has_begun = False
        self.kept: int | None = None
        self.collected: list[Segment] | None = None

    def segments(self) -> list[Segment]:
        assert self.collected is not None
        return self.collected


class PoolVisit(Lent):
    def __init__(self, line: Line, name: str) -> None:
        self._line, self._name = line, name
        self._talks: list[_Talk] = []

    def converse(self, prompt: Prompt) -> Conversation:
        self._talks.append(talk := _Conversation(self._line, self._new_key(), prompt))
        return talk

    async def collect(self) -> None:
        kept = {talk.key: talk.kept for talk in self._talks if talk.has_begun}
        segments = await self._line.ask("collect", kept) if kept else {}
        self._line.keys.difference_update(kept)
        for talk in self._talks:
            talk.collected = segments.get(talk.key, [])

    def leave(self) -> None:
        if left := self._line.keys.intersection(talk.key for talk in self._talks):
            self._line.keys -= left
            self._line.pool.actor.drop.remote(list(left))

    def _new_key(self) -> str:
        self._line.keys.add(key := f"{self._name}-{len(self._talks)}")
        return key


class AgentVisit(PoolVisit):
    def __init__(self, line: Line, name: str) -> None:
        super().__init__(line, name)
        self._released: set[str] = set()

    def thread(self, max_tokens: int) -> Thread:
        self._talks.append(talk := _Thread(self._line, self._new_key(), max_tokens, self._released))
        return talk


class _Conversation(_Talk):
    def __init__(self, line: Line, key: str, prompt: Prompt) -> None:
        super().__init__(line, key)
        self._prompt = without_files(prompt)
        self._restart: str | None = None

    async def reply(self, results: Sequence[str]) -> Reply:
        return await self._take_turn(results)

    async def summarise(self) -> Reply:
        return await self._take_turn(None)

    def restart(self, instruction: str) -> None:
        self._restart = instruction

    def close(self) -> None:
        """The visit's end frees it."""

    async def _take_turn(self, results: Sequence[str] | None) -> Reply:
        turn = Turn(results, self._restart, None if self.has_begun else self._prompt)
        self._restart = None
        reply: Reply = await self.line.ask("take_turn", self.key, turn)
        self.has_begun = True
        return reply


class _Thread(_Talk):
    def __init__(self, line: Line, key: str, max_tokens: int, released: set[str]) -> None:
        super().__init__(line, key)
        self.tokens = 0
        self._max_tokens, self._released = max_tokens, released
        self._asked = 0

    async def answer(self, request: ChatRequest) -> Draft:
        self._asked = number = self._asked + 1
        released = list(self._released - {self.key})
        self._released.clear()
        max_tokens = None if self.has_begun else self._max_tokens
        question = Question(request, number, self.kept, released, max_tokens)
        answer: Answer = await self.line.ask("answer", self.key, question)
        self.has_begun = True
        keep = partial(self._keep, number, answer.tokens)
        return Draft(answer.response, answer.whole, keep, answer.tokens)

    def release(self) -> None:
        self._released.add(self.key)

    def _keep(self, number: int, tokens: int) -> None:
        self.kept, self.tokens = number, tokens
