"""The agent loop: ask the policy, run its calls, and repeat until it submits or hits a limit."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, ParamSpec

from envfarm import yielding
from envfarm.config import Limits
from envfarm.episode import Context, Segment, Stop, ToolCall, Turn
from envfarm.errors import BudgetSpent, GuestError, PolicyError
from envfarm.farm.vm import VM
from envfarm.harness.summary import handovers
from envfarm.harness.toolbox import Submit, Toolbox, refused
from envfarm.plugins import describe_crash
from envfarm.policy.protocol import Call, Conversation, ModelConversation, Reply
from envfarm.policy.window import NoRoom

P = ParamSpec("P")
Asking = Callable[[], AbstractContextManager[None]]

NO_CALL = "You made no tool call. Call a tool to go on, or call submit if the task is done."


@contextmanager
def blaming_the_engine() -> Iterator[None]:
    """Whatever a policy's code raises becomes a `PolicyError`, and so an `error` episode."""
    try:
        yield
    except (PolicyError, BudgetSpent):
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise PolicyError(f"the policy raised {describe_crash(error)}") from error


@dataclass
class AgentLoop:
    """One episode's loop. Its fields hold what happened, even if `run` raised."""

    conversation: Conversation
    vm: VM
    limits: Limits
    toolbox: Toolbox = field(default_factory=Toolbox)
    instruction: str = ""
    """With which each context after a summary opens."""
    asking: Asking = nullcontext
    """Wraps each wait for the model."""
    system: str = ""
    summary_request: str | None = None
    """This and `system` are for the record: the conversation has them from its prompt."""
    turns: list[Turn] = field(default_factory=list)
    contexts: list[Context] = field(default_factory=list)
    stop: Stop | None = None
    summaries: int = 0
    model_seconds: float = 0.0

    async def run(self) -> None:
        self._deadline = self.vm.link.busy_seconds + self.limits.seconds
        self._record_context(self.instruction)
        try:
            reply: Reply | None = await self._ask(self.conversation.reply, [])
            while reply:
                await self._act(reply)
                reply = None if self.stop else await self._next_reply(reply)
            self.stop = self.stop or Stop.TOKEN_LIMIT
        finally:
            if isinstance(self.conversation, ModelConversation):
                self.conversation.close()

    def segments(self) -> list[Segment]:
        return self.conversation.segments()

    def _record_context(self, request: str) -> None:
        context = Context(
            first_turn=len(self.turns),
            system=self.system,
            tools=self.toolbox.schemas,
            opening=[{"role": "user", "content": request}],
        )
        self.contexts.append(context)

    async def _act(self, reply: Reply) -> None:
        calls = [
            (await self._execute(call)).model_copy(update={"malformed": bool(call.malformed)})
            for call in reply.calls
        ]
        self.stop = self.stop or self._limit_reached(reply)
        feedback = None if calls or self.stop else NO_CALL
        self.turns.append(_turn(reply, tool_calls=calls, feedback=feedback))

    async def _next_reply(self, last: Reply) -> Reply | None:
        """None if the context is full, and no other can follow."""
        if not last.out_of_tokens:
            results = [call.output for call in self.turns[-1].tool_calls] or [NO_CALL]
            with suppress(NoRoom):
                return await self._ask(self.conversation.reply, results)
        if conversation := self._summariser:
            with suppress(NoRoom):
                return await self._go_on_from_a_summary(conversation)
        return None

    async def _go_on_from_a_summary(self, conversation: ModelConversation) -> Reply | None:
        summary, last = await self._ask(conversation.summarise), self.turns[-1]
        self.turns.append(_turn(summary, is_summary=True))
        asked = {"summary_request": self.summary_request}
        self.contexts[-1] = self.contexts[-1].model_copy(update=asked)
        self.summaries += 1
        # A model that thinks first may use all its room for that.
        notes = summary.text or summary.reasoning
        for opening, shown in handovers(self.instruction, notes, last.tool_calls):
            conversation.restart(opening)
            with suppress(NoRoom):
                reply = await self._ask(conversation.reply, [])
                self.turns[-2] = last.model_copy(update={"tool_calls": shown, "feedback": None})
                self._record_context(opening)
                return reply
        return None

    async def _ask(
        self, question: Callable[P, Awaitable[Reply]], *args: P.args, **kwargs: P.kwargs
    ) -> Reply:
        """A slow engine is not the policy's doing, so it causes an error and never a truncation."""
        started = time.monotonic()
        try:
            async with yielding.hold().timeout(self.limits.reply_seconds):
                with self.asking(), blaming_the_engine():
                    return await question(*args, **kwargs)
        except TimeoutError:
            raise PolicyError(f"no reply within {self.limits.reply_seconds:g} s") from None
        finally:
            self.model_seconds += time.monotonic() - started

    async def _execute(self, call: Call) -> ToolCall:
        if self.stop:
            return refused(call, "not run, because the episode has ended.")
        vm = self.vm.as_root() if call.as_root else self.vm
        try:
            result = await self.toolbox.execute(call, vm, self._seconds_left)
        except GuestError as error:
            self.stop = Stop.GUEST_LOST
            return refused(call, f"{error}.")
        if call.tool == Submit.name and not result.failed:
            self.stop = Stop.SUBMITTED
        elif self._seconds_left <= 0:
            self.stop = Stop.TIME_LIMIT
        return result

    @property
    def _seconds_left(self) -> float:
        return self._deadline - self.vm.link.busy_seconds

    @property
    def _summariser(self) -> ModelConversation | None:
        conversation, may = self.conversation, self.summaries < self.limits.summaries
        return conversation if may and isinstance(conversation, ModelConversation) else None

    def _limit_reached(self, reply: Reply) -> Stop | None:
        if reply.out_of_tokens and not self._summariser:
            return Stop.TOKEN_LIMIT
        taken = len(self.turns) - self.summaries + 1
        return Stop.TURN_LIMIT if taken >= self.limits.turns else None


def _turn(reply: Reply, **fields: Any) -> Turn:
    return Turn(
        text=reply.text, reasoning=reply.reasoning, sampled_tokens=reply.sampled_tokens, **fields
    )
