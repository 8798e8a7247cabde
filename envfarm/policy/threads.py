"""What a policy offers to an agent program, which keeps its own history and may rewrite it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol, TypeVar, cast, runtime_checkable

from pydantic_core import from_json

from envfarm.episode import Segment
from envfarm.policy.protocol import Reply
from envfarm.policy.responder import ChatRequest, Message, Refusal, Response

T = TypeVar("T")

CONTEXT_FULL = "context_length_exceeded"

# Far above real text, at about 4. The floor is for what a small model's template leaves out.
_MOST_BYTES_A_TOKEN, _BYTES_ALWAYS_TAKEN = 24, 1 << 17


@dataclass(frozen=True)
class Draft:
    """An answer that is not yet part of its thread."""

    response: Response
    whole: Reply
    """All that was sampled. That is more than the response has if a stop string cut it."""
    keep: Callable[[], None]
    tokens: int
    """The thread's, once it is kept."""


class Thread(Protocol):
    """One context window, which only grows."""

    @property
    def tokens(self) -> int: ...

    async def answer(self, request: ChatRequest) -> Draft:
        """Raises `Refusal`, `BudgetSpent`, or `PolicyError` if the engine fails.

        The first request that is kept has a whole history. Each later one has only the messages
        that follow the last answer, and none of them is an assistant's.
        """

    def segments(self) -> list[Segment]:
        """One at most."""

    def release(self) -> None:
        """Frees what only makes the next answer quicker."""


@runtime_checkable
class AgentPolicy(Protocol):
    """A policy with a model that can answer any chat, and so can drive an agent program."""

    def thread(self, max_tokens: int) -> Thread: ...


def context_full(limit: int, used: int | None = None) -> Refusal:
    """Clients know this refusal by the words "maximum context length is", not only by its code."""
    size = f"take {used} tokens, which leaves" if used else "leave"
    message = f"This model's maximum context length is {limit} tokens. The messages {size} no room."
    return Refusal(message, CONTEXT_FULL, "messages")


def checked(value: T, tokens: int) -> T:
    """A copy of a request's parts that any tokenizer and transcript takes, or `Refusal`.

    What is far too large for a context of `tokens` is refused before the work of counting it.
    """
    try:
        data = json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="replace")
        room = max(tokens * _MOST_BYTES_A_TOKEN, _BYTES_ALWAYS_TAKEN) - len(data)
        if room < 0 or _indentation(value) > room:
            raise context_full(tokens)
        return cast(T, from_json(data))
    except (ValueError, RecursionError):
        raise Refusal("The request is nested too deeply, or has a number out of range.") from None


def _indentation(value: object) -> int:
    """Some templates indent their JSON, which makes a deep schema hundreds of times as long."""
    spaces, depth, level = 0, 0, [value]
    while level:
        spaces, depth = spaces + 4 * depth * len(level), depth + 1
        inner = (
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, dict | list | tuple)
        )
        level = [*chain.from_iterable(inner)]
    return spaces


def arguments_of(call: dict[str, Any]) -> dict[str, Any]:
    """Of a call in a history, or `ValueError`."""
    arguments = from_json(call["function"].get("arguments") or "{}", allow_inf_nan=False)
    json.dumps(arguments, allow_nan=False)  # 1e999 is valid JSON.
    if not isinstance(arguments, dict):
        raise ValueError("a tool call's arguments should be one JSON object")
    return arguments


def in_call_order(said: Message, heard: Sequence[Message]) -> list[Message]:
    """Templates show no ids, so a model can tell which call an output answers only by its place."""
    places = {call.get("id"): place for place, call in enumerate(said.get("tool_calls") or ())}
    outputs = (message for message in heard if message["role"] == "tool")
    ordered = iter(sorted(outputs, key=lambda m: places.get(m.get("tool_call_id"), len(places))))
    return [next(ordered) if message["role"] == "tool" else message for message in heard]
