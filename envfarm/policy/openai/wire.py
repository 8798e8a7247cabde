"""What a server sends back. Servers differ, so only what is used is required."""

import json
import re
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, OnErrorOmit, WrapValidator

_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|maximum model length|(prompt|input) is too long", re.I
)
_FILTERED = {"content_filter", "content_policy_violation", "invalid_prompt"}


def _as_text(content: Any) -> Any:
    """Content may be null, or a list of parts of which some are the model's reasoning."""
    if isinstance(content, list):
        parts = (part for part in content if isinstance(part, dict) and part.get("type") == "text")
        content = "".join(str(part.get("text", "")) for part in parts)
    if isinstance(content, str):
        return content.encode(errors="replace").decode()
    return "" if content is None else content


def _or_none(value: Any, validate: Any) -> Any:
    try:
        return validate(value)
    except ValueError:
        return None


_Text = Annotated[str, BeforeValidator(_as_text)]
_Inessential = WrapValidator(_or_none)


class _Candidate(BaseModel):
    token: _Text
    logprob: float = Field(allow_inf_nan=False)


class _Position(_Candidate):
    top_logprobs: list[OnErrorOmit[_Candidate]] | None = None


class _Logprobs(BaseModel):
    content: list[_Position]


class _Message(BaseModel):
    content: _Text = ""
    refusal: _Text = ""


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None
    logprobs: Annotated[_Logprobs | None, _Inessential] = None


class _Counts(BaseModel):
    prompt_tokens: NonNegativeInt = 0
    completion_tokens: NonNegativeInt = 0


class ChatResponse(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: Annotated[_Counts | None, _Inessential] = None

    @property
    def prompt_tokens(self) -> int:
        return self.usage.prompt_tokens if self.usage else 0

    @property
    def completion_tokens(self) -> int:
        return self.usage.completion_tokens if self.usage else 0


@dataclass(frozen=True)
class Complaint:
    """A response that is not a completion. Its text is the server's, and may quote a secret."""

    status: int
    message: str = field(repr=False)
    code: str = field(repr=False)

    @property
    def too_long(self) -> bool:
        """The server says that the model's context is full."""
        said = _TOO_LONG.search(f"{self.code} {self.message}")
        return self.status in (400, 413, 422) and said is not None

    @property
    def exceeded_limit(self) -> str | None:
        """A limit on one request that is the operator's, and not the model's."""
        if self.status in (413, 429) and self.message.startswith("Request too large"):
            return "the account's limit on tokens a minute"
        return "the server's or proxy's limit on a request's size" if self.status == 413 else None

    @property
    def filtered(self) -> bool:
        return self.code in _FILTERED

    @property
    def may_pass(self) -> bool:
        if self.exceeded_limit or self.filtered or self.code == "insufficient_quota":
            return False
        return self.status in (200, 408, 409, 429) or self.status >= 500


def read_response(body: bytes) -> ChatResponse | None:
    try:
        return ChatResponse.model_validate(_parse(body))
    except ValueError:
        return None


def read_complaint(status: int, body: bytes) -> Complaint:
    value = _parse(body)
    error = value.get("error", value) if isinstance(value, dict) else value
    if isinstance(error, dict) and "message" in error:
        # llama.cpp puts the status in `code`, and the kind of fault in `type`.
        code = error["code"] if isinstance(error.get("code"), str) else error.get("type")
        return Complaint(status, str(error["message"]), str(code))
    return Complaint(status, str(error), "")


def _parse(body: bytes) -> Any:
    """The JSON value, or else the text. pydantic's parser would fail on half a surrogate pair."""
    text = body.decode(errors="replace")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
