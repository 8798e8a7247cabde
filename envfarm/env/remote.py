"""A policy for one episode, whose turns come from outside. So the agent loop is a run's own."""

import asyncio
from collections.abc import Sequence
from itertools import count

from envfarm.episode import Segment
from envfarm.policy.openai.answer import read_answer
from envfarm.policy.openai.wire import ChatResponse
from envfarm.policy.protocol import Call, Conversation, Prompt, Reply
from envfarm.policy.scripted import NoopPolicy
from envfarm.policy.window import NoRoom


class RemotePolicy(NoopPolicy):
    def __init__(self) -> None:
        self.prompt: asyncio.Future[Prompt] = asyncio.get_running_loop().create_future()
        self.unanswered: asyncio.Future[str] | None = None
        """Of the call that the loop took last, if it has asked for no other since."""
        self._turns: asyncio.Queue[tuple[Call, asyncio.Future[str]] | None] = asyncio.Queue()

    def play(self, call: Call) -> asyncio.Future[str]:
        """Its output, unless the episode ends first or by this call."""
        output = asyncio.get_running_loop().create_future()
        self._turns.put_nowait((call, output))
        return output

    def stop(self) -> None:
        """After the calls so far, the episode ends as one whose context is full."""
        self._turns.put_nowait(None)

    def converse(self, prompt: Prompt) -> Conversation:
        self.prompt.set_result(prompt)
        return self

    async def reply(self, results: Sequence[str]) -> Reply:
        if self.unanswered:
            self.unanswered.set_result(results[0])
            self.unanswered = None
        if turn := await self._turns.get():
            call, self.unanswered = turn
            return Reply(calls=[call])
        if results:
            raise NoRoom
        # With no room for a first turn, the loop would blame the engine.
        return Reply(out_of_tokens=True)

    def segments(self) -> list[Segment]:
        return []


def read_call(name: object, arguments: object) -> Call:
    """As the `openai:` policy reads it, so whatever a model wrote is a call."""
    message = {"tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    response = ChatResponse.model_validate({"choices": [{"message": message}]})
    return read_answer(response, map(str, count()), str).reply.calls[0]
