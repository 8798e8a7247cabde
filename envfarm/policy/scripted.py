"""Policies that play fixed calls and then submit."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import Field, JsonValue

from envfarm.config import Sampling
from envfarm.episode import Segment
from envfarm.errors import InputError
from envfarm.inputs import Strict, read_jsonl, validate
from envfarm.policy.protocol import Call, Conversation, Prompt, Reply
from envfarm.task import Task


class AuthorsCall(Call):
    """The oracle's or a hack's. It may use any built-in tool, whatever the task's tool set."""


class Playback:
    def __init__(self, turns: Iterable[Sequence[Call]]) -> None:
        self._turns = iter(turns)

    async def reply(self, results: Sequence[str]) -> Reply:
        return Reply(calls=next(self._turns, [Call("submit")]))

    def segments(self) -> list[Segment]:
        return []


class NoopPolicy:
    """`noop` submits at once."""

    def __init__(self, argument: str, sampling: Sampling) -> None:
        if argument:
            raise InputError(f"takes no argument (got '{argument}')")

    def check(self, task: Task) -> None:
        pass

    async def open(self) -> None:
        pass

    async def close(self) -> None:
        pass

    def converse(self, prompt: Prompt) -> Conversation:
        return Playback([])


class _Line(Strict):
    tool: str
    args: dict[str, JsonValue] = Field(default_factory=dict)


class ScriptPolicy(NoopPolicy):
    """`script:FILE` plays one call a turn from a JSONL file."""

    def __init__(self, argument: str, sampling: Sampling) -> None:
        if not argument:
            raise InputError("needs a file, as in script:calls.jsonl")
        rows = read_jsonl(Path(argument).expanduser())
        lines = (validate(_Line, row, place) for place, row in rows)
        self._turns = [[Call(line.tool, line.args)] for line in lines]

    def converse(self, prompt: Prompt) -> Conversation:
        return Playback(self._turns)
