"""Answers one episode's agent program, within the episode's limits, and records what it was told.

An answer is recorded whole before any of it is given, so an agent sees no token that is not.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from dataclasses import replace
from random import Random

from envfarm import yielding
from envfarm.config import Limits
from envfarm.episode import Context, Segment, Stop, Turn
from envfarm.errors import BudgetSpent, PolicyError
from envfarm.plugins import describe_crash
from envfarm.policy.responder import ChatRequest, Listener, Refusal, Response
from envfarm.policy.threads import CONTEXT_FULL, AgentPolicy, Draft, Thread, checked
from envfarm.serving.recording_threads import History, Strand, Strands
from envfarm.serving.recording_transcript import contexts_of, turns_of

_AT_ONCE = 8
# Requests that are refused or given up cost work too. There may be this many more than turns.
_SPARE_MISSES = 16


class Recording:
    """A `Responder` for one guest. `isinstance(policy, AgentPolicy)` says if a policy will do."""

    def __init__(
        self,
        policy: AgentPolicy,
        limits: Limits,
        seed: int,
        asking: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`asking` wraps each stretch of time in which the model has a request."""
        self.stop: Stop | None = None
        """The limit that the agent ran into."""
        self.failure: PolicyError | BudgetSpent | None = None
        """For the host to raise. The guest is never told what it was."""
        self.ended = asyncio.Event()
        """Set with either of those, and by `close`. No request is answered afterwards."""
        self.model_seconds = 0.0
        self._policy, self._limits, self._seed, self._asking = policy, limits, seed, asking
        self._hold = yielding.hold()
        self._strands = Strands()
        self._asked: Counter[bytes] = Counter()
        self._warm: deque[Thread] = deque()
        self._deadlines: set[asyncio.Timeout] = set()
        self._settled = asyncio.Event()
        self._stretch = ExitStack()
        self._running = self._misses = self._tokens = 0
        self._is_full = self._has_left = False

    @property
    def turns(self) -> list[Turn]:
        return [*turns_of(self._strands.all)]

    @property
    def contexts(self) -> list[Context]:
        return [*contexts_of(self._strands.all)]

    def segments(self) -> list[Segment]:
        return [segment for strand in self._strands.all for segment in strand.thread.segments()]

    def hang_up(self) -> None:
        """The agent has exited. Requests in flight add nothing now, but the engine may fail one."""
        self._has_left = True

    def close(self) -> None:
        """Gives up the requests in flight. An agent that quit at a full context was truncated."""
        self._end(Stop.TOKEN_LIMIT if self._is_full else None)
        while self._warm:
            self._warm.pop().release()

    async def chat(self, request: ChatRequest, listener: Listener | None = None) -> Response:
        try:
            async with self._place():
                return await self._answer(request)
        except (Refusal, asyncio.CancelledError) as miss:
            self._is_full |= isinstance(miss, Refusal) and miss.code == CONTEXT_FULL
            self._misses += 1
            if self._misses >= self._limits.turns + _SPARE_MISSES:
                self._end(Stop.TURN_LIMIT)
            raise
        except Exception as error:
            self._fail(error)
            raise PolicyError("the model is not available") from None

    async def _answer(self, request: ChatRequest) -> Response:
        self._refuse_if_ended()
        history = History(*checked((request.messages, request.tools), self._limits.tokens))
        if stop := self._limit_reached():
            self._strands.overhear(history)
            self._end(stop)
            self._refuse_if_ended()
        seed = self._seed_for(history)
        decoding = replace(request.decoding, temperature=None, top_p=None, seed=seed)
        request = replace(
            request, messages=history.messages, tools=history.tools, decoding=decoding
        )
        if strand := self._strands.continued_by(history):
            try:
                heard = history.heard_after(strand.exchanges[-1])
                return await self._grow(strand, history, replace(request, messages=heard))
            except Refusal as refusal:
                # Without the reasoning that the agent has dropped, its messages may well fit.
                has_reasoned = any(exchange.reply.reasoning for exchange in strand.exchanges)
                if not (refusal.code == CONTEXT_FULL and has_reasoned):
                    raise
        strand = Strand(self._policy.thread(self._limits.tokens), history.messages, history.tools)
        return await self._grow(strand, history, request)

    async def _grow(self, strand: Strand, history: History, request: ChatRequest) -> Response:
        draft, before = await self._draft(strand, request), strand.thread.tokens
        self._strands.add(strand, history, draft)
        self._tokens += strand.thread.tokens - before
        self._is_full = False
        return draft.response

    async def _draft(self, strand: Strand, request: ChatRequest) -> Draft:
        strand.is_busy = True
        try:
            async with self._hold.timeout(self._limits.reply_seconds) as deadline:
                self._deadlines.add(deadline)
                try:
                    draft = await strand.thread.answer(request)
                finally:
                    self._deadlines.discard(deadline)
        except TimeoutError:
            if self.ended.is_set():
                self._refuse_if_ended()
            raise PolicyError(f"no reply within {self._limits.reply_seconds:g} s") from None
        finally:
            strand.is_busy = False
            self._keep_warm(strand.thread)
        self._refuse_if_ended()
        return draft

    def _seed_for(self, history: History) -> int:
        """It does not depend on the order in which parallel requests arrive."""
        self._asked[history.digest] += 1
        source = f"{self._seed} {history.digest.hex()} {self._asked[history.digest]}"
        return Random(source).getrandbits(31)

    def _limit_reached(self) -> Stop | None:
        """An episode may record as many tokens as one of our own harness can, in all contexts."""
        limits = self._limits
        if self._strands.answers >= limits.turns:
            return Stop.TURN_LIMIT
        return Stop.TOKEN_LIMIT if self._tokens >= limits.tokens * (limits.summaries + 1) else None

    @asynccontextmanager
    async def _place(self) -> AsyncIterator[None]:
        """A request waits while too many run, or while those that do could reach a limit."""
        while self._running and self._running >= self._places():
            await self._settled.wait()
        if not self._running:
            self._stretch.enter_context(self._timed())
        self._running += 1
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                self._stretch.close()
            self._settled.set()
            self._settled.clear()

    def _places(self) -> int:
        limits = self._limits
        contexts = limits.summaries + 1 - self._tokens // limits.tokens
        return min(_AT_ONCE, limits.turns - self._strands.answers, contexts)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.monotonic()
        with self._asking():
            yield
        self.model_seconds += time.monotonic() - started

    def _keep_warm(self, thread: Thread) -> None:
        """No agent says that it has left a thread, so only the latest keep their caches."""
        if thread in self._warm:
            self._warm.remove(thread)
        self._warm.append(thread)
        while len(self._warm) > (0 if self.ended.is_set() else _AT_ONCE):
            self._warm.popleft().release()

    def _fail(self, error: Exception) -> None:
        if not self.ended.is_set():
            crash = PolicyError(f"the policy raised {describe_crash(error)}")
            self.failure = error if isinstance(error, PolicyError | BudgetSpent) else crash
        self._end(None)

    def _end(self, stop: Stop | None) -> None:
        if self.ended.is_set():
            return
        self.stop = stop
        self.ended.set()
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    def _refuse_if_ended(self) -> None:
        if self.ended.is_set() or self._has_left:
            raise Refusal("The episode has ended.", "episode_ended")
