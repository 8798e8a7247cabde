"""The interface between an OpenAI-compatible endpoint and the model behind it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

from envfarm.episode import Segment
from envfarm.policy.protocol import Reply

Message = dict[str, Any]
"""In the OpenAI shape, with a `role` of system, user, assistant or tool, and text as `content`.

An assistant's may have `reasoning_content` and `tool_calls`, whose `arguments` are JSON text.
"""


class Refusal(Exception):
    """The request is at fault, so its client is told why and nothing else fails."""

    def __init__(
        self, message: str, code: str | None = None, param: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.code = code
        self.param = param
        self.status = status


@dataclass(frozen=True)
class Decoding:
    """What is None is the server's choice."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop: Sequence[str] = ()
    seed: int | None = None
    logprobs: int | None = None
    """If set, the answer lists its tokens, each with this many of the likeliest in its place."""
    prediction: str = ""
    """Text that much of the answer may repeat. It can change only the speed."""
    store: bool = True
    """The client lets a server that records keep this request."""
    with_segment: bool = False
    """The response is to have its `segment`."""


@dataclass(frozen=True)
class Origin:
    """Which choice of which answer a request is for, and what its client said of itself."""

    answer: str = ""
    choice: int = 0
    model: str = ""
    user: str = ""


@dataclass(frozen=True)
class ChatRequest:
    messages: Sequence[Message]
    tools: Sequence[dict[str, Any]] = ()
    decoding: Decoding = Decoding()
    required: Sequence[str] = ()
    """If there are any, the answer must be a call of one of these tools."""
    parallel: bool = True
    """Whether the answer may hold more than one call."""
    schema: dict[str, Any] | None = None
    """The answer must be JSON of this schema."""
    origin: Origin = Origin()


@dataclass(frozen=True)
class TextRequest:
    prompt: str | Sequence[int]
    decoding: Decoding = Decoding()
    origin: Origin = Origin()


@dataclass(frozen=True)
class Token:
    id: int
    data: bytes
    logprob: float
    version: int
    likeliest: Sequence["Token"] = ()


@dataclass(frozen=True)
class Piece:
    """More of an answer. It is never taken back."""

    text: str = ""
    reasoning: str = ""
    tokens: Sequence[Token] = ()
    model: str = ""
    """As in `Response`."""


Listener = Callable[[Piece], None]


@dataclass(frozen=True)
class Response:
    reply: Reply
    """Its text and reasoning start with those of the pieces. A malformed call is in its text."""
    call_ids: Sequence[str]
    """One for each of the reply's calls that is not malformed."""
    finish: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    versions: Sequence[int] = ()
    """Of the weights that wrote it, in order."""
    tokens: Sequence[Token] = ()
    """If log-probs were asked for. They start with those of the pieces."""
    model: str = ""
    """The one that wrote it, if the server has several."""
    segment: Segment | None = None
    """Its exact tokens, if they can be trained on."""


class Responder(Protocol):
    async def chat(self, request: ChatRequest, listener: Listener | None = None) -> Response:
        """Raises `Refusal`, or `PolicyError` if the engine fails. It need give no pieces.

        What it cannot honour in the request, it refuses. It is cancelled if the client leaves.
        """


@runtime_checkable
class Completer(Responder, Protocol):
    async def complete(self, request: TextRequest, listener: Listener | None = None) -> Response:
        """Like `chat`, but the text goes on from the prompt, with no template and no calls."""
