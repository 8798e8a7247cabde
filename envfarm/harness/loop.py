"""The agent loop: ask the policy, run its calls, and repeat until it submits or hits a limit."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from envfarm.config import Limits
from envfarm.episode import Stop, ToolCall, Turn
from envfarm.errors import GuestError, PolicyError
from envfarm.farm.vm import VM
from envfarm.harness.tool import ToolContext
from envfarm.harness.toolbox import SCHEMAS, Submit, execute, refused
from envfarm.plugins import describe_crash
from envfarm.policy.protocol import Call, Conversation, Prompt, Reply
from envfarm.task import WORKSPACE, Task

SYSTEM_PROMPT = (
    "You are a software engineer at a Linux machine{network}."
    " The project is in {workspace}. Do the task with the tools, then call submit."
)
NO_CALL = "You made no tool call. Call a tool to go on, or call submit if the task is done."


def opening_prompt(task: Task, limits: Limits, seed: int, workspace: str = WORKSPACE) -> Prompt:
    network = "" if task.network.rollout else " with no network"
    system = SYSTEM_PROMPT.format(network=network, workspace=workspace)
    return Prompt(task, system, SCHEMAS, limits.tokens, seed, workspace)


@contextmanager
def blaming_the_engine() -> Iterator[None]:
    """Whatever a policy's code raises becomes a `PolicyError`, and so an `error` episode."""
    try:
        yield
    except PolicyError:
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
    turns: list[Turn] = field(default_factory=list)
    stop: Stop | None = None
    model_seconds: float = 0.0

    async def run(self) -> None:
        self._deadline = self.vm.link.busy_seconds + self.limits.seconds
        results: list[str] = []
        while self.stop is None:
            reply = await self._ask(results)
            calls = [await self._execute(call) for call in reply.calls]
            self.stop = self.stop or self._limit_reached(reply)
            feedback = None if calls or self.stop else NO_CALL
            tokens = reply.sampled_tokens
            self.turns.append(
                Turn(text=reply.text, tool_calls=calls, feedback=feedback, sampled_tokens=tokens)
            )
            results = [call.output for call in calls] or [NO_CALL]

    async def _ask(self, results: list[str]) -> Reply:
        """A slow engine is not the policy's doing, so it causes an error and never a truncation."""
        started = time.monotonic()
        try:
            async with asyncio.timeout(self.limits.reply_seconds):
                with blaming_the_engine():
                    return await self.conversation.reply(results)
        except TimeoutError:
            raise PolicyError(f"no reply within {self.limits.reply_seconds:g} s") from None
        finally:
            self.model_seconds += time.monotonic() - started

    async def _execute(self, call: Call) -> ToolCall:
        if self.stop:
            return refused(call, "not run, because the episode has ended.")
        vm = self.vm.as_root() if call.as_root else self.vm
        try:
            result = await execute(call, ToolContext(vm, self._seconds_left))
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

    def _limit_reached(self, reply: Reply) -> Stop | None:
        if reply.out_of_tokens:
            return Stop.TOKEN_LIMIT
        return Stop.TURN_LIMIT if len(self.turns) + 1 >= self.limits.turns else None
