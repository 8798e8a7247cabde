"""The interface between an OpenAI-compatible endpoint and the model behind it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from envfarm.policy.protocol import Reply

Message = dict[str, Any]
"""In the OpenAI shape, with a `role` of system, user, assistant or tool, and text as `content`.

An assistant's may have `reasoning_content` and `tool_calls`, whose `arguments` are JSON text.
"""


class Refusal(Exception):
    """The request is at fault, so its client is told why and nothing else fails."""

    def __init__(self, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.param = param


@dataclass(frozen=True)
class Decoding:
    """What is None is the server's choice."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop: Sequence[str] = ()
    seed: int | None = None


@dataclass(frozen=True)
class ChatRequest:
    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] = ()
    decoding: Decoding = Decoding()


@dataclass(frozen=True)
class Piece:
    """More of an answer. It is never taken back."""

    text: str = ""
    reasoning: str = ""


Listener = Callable[[Piece], None]


@dataclass(frozen=True)
class Response:
    reply: Reply
    """Its text and reasoning start with those of the pieces. A malformed call is in its text."""
    call_ids: Sequence[str]
    """One for each of the reply's calls that is not malformed."""
    finish: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int


class Responder(Protocol):
    async def chat(self, request: ChatRequest, listener: Listener | None = None) -> Response:
        """Raises `Refusal`, or `PolicyError` if the engine fails. It need give no pieces."""
