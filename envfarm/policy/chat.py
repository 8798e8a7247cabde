"""The interface to a model that answers messages with text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from envfarm.errors import ModelError

TOP_LOGPROBS = 5


class PromptTooLong(ModelError):
    """The messages and a reply do not fit in the model's context. Shorter ones may."""


class ReplyCutOff(ModelError):
    """The reply reached a limit on its own length. The model is up."""


class PromptRefused(ModelError):
    """The model, or a filter before it, declined because of what the messages say."""


@dataclass(frozen=True)
class Token:
    text: str
    logprobs: Mapping[str, float]
    """Of this token and of the likeliest others in its place, by their text."""


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: Sequence[Token] = ()
    """Empty unless log-probs were asked for and the model offers them."""


class ChatModel(Protocol):
    async def complete(
        self,
        messages: Sequence[Mapping[str, str]],
        *,
        schema: Mapping[str, Any] | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        logprobs: bool = False,
        prediction: str = "",
    ) -> Completion:
        """Raises `ModelError` if there is no whole reply.

        A model may pass over any of the options, so check the reply against `schema` yourself.
        `prediction` is text that much of the reply may repeat. It can change only the speed.
        """


@dataclass
class Usage:
    requests: int = 0
    """Those that failed and those that were retries too."""
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Provider(ChatModel, Protocol):
    """A kind of model, made as `Class(argument, config)` from the spec `name:argument`.

    The constructor is quick, and raises `InputError` on bad settings. Slow work goes in `open`.
    """

    usage: Usage

    async def open(self) -> None: ...

    async def close(self) -> None:
        """Safe to call even if `open` failed or never ran."""
