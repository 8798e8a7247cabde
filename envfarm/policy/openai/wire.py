"""What a server sends back. Servers differ, so only what is used is required."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, OnErrorOmit, WrapValidator

from envfarm.inputs import encodable

_BYTES_A_TOKEN = 4
# With these, a server answers 200 although it gave up on the reply.
_ABORTED = {"error", "abort", "insufficient_system_resource"}


def estimate_tokens(value: Any) -> int:
    """Of a part of a request, for as long as no server has counted them."""
    text = json.dumps(value, ensure_ascii=False)
    return -(-len(text.encode(errors="replace")) // _BYTES_A_TOKEN)


def _as_text(content: Any) -> Any:
    """Content may be null, or a list of parts of which some are the model's reasoning."""
    if isinstance(content, list):
        parts = (part for part in content if isinstance(part, dict) and part.get("type") == "text")
        content = "".join(str(part.get("text", "")) for part in parts)
    if isinstance(content, str):
        return encodable(content)
    return "" if content is None else content


def _or_none(value: Any, validate: Any) -> Any:
    try:
        return validate(value)
    except ValueError:
        return None


_Text = Annotated[str, BeforeValidator(_as_text)]
_Inessential = WrapValidator(_or_none)
_Count = Annotated[int, Field(ge=0, le=10**9)]
_Optional = Annotated[_Count | None, _Inessential]


class _Candidate(BaseModel):
    token: _Text
    logprob: float = Field(allow_inf_nan=False)


class _Position(_Candidate):
    top_logprobs: list[OnErrorOmit[_Candidate]] | None = None


class _Logprobs(BaseModel):
    content: list[_Position]


class _Function(BaseModel):
    name: Annotated[_Text | None, _Inessential] = None
    arguments: Any = None


class WireCall(BaseModel, extra="allow"):
    """Whatever a model made of a call is read, so that it is scored and not tried again."""

    id: Annotated[_Text | None, _Inessential] = None
    function: Annotated[_Function | None, _Inessential] = None


class _Message(BaseModel, extra="allow"):
    content: _Text = ""
    refusal: _Text = ""
    tool_calls: list[Annotated[WireCall | None, _Inessential]] | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None
    native_finish_reason: Any = None
    logprobs: Annotated[_Logprobs | None, _Inessential] = None

    @property
    def was_aborted(self) -> bool:
        """OpenRouter reports a model's bad call as an error too."""
        is_bad_call = self.native_finish_reason == "MALFORMED_FUNCTION_CALL"
        return self.finish_reason in _ABORTED and not is_bad_call


class _Details(BaseModel):
    cached_tokens: _Optional = None
    reasoning_tokens: _Optional = None


class _Counts(BaseModel):
    prompt_tokens: _Count = 0
    completion_tokens: _Count = 0
    total_tokens: _Optional = None
    prompt_tokens_details: Annotated[_Details | None, _Inessential] = None
    completion_tokens_details: Annotated[_Details | None, _Inessential] = None


class ChatResponse(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: Annotated[_Counts | None, _Inessential] = None

    @property
    def prompt_tokens(self) -> int:
        return self.usage.prompt_tokens if self.usage else 0

    @property
    def completion_tokens(self) -> int:
        """Reasoning included, which some servers count only in their total."""
        usage = self.usage or _Counts()
        return max(usage.completion_tokens, (usage.total_tokens or 0) - usage.prompt_tokens)

    @property
    def cached_tokens(self) -> int:
        """Those of the prompt that the server had seen before."""
        details = (self.usage or _Counts()).prompt_tokens_details or _Details()
        return min(details.cached_tokens or 0, self.prompt_tokens)

    @property
    def counts_reasoning(self) -> bool:
        usage = self.usage or _Counts()
        details = usage.completion_tokens_details or _Details()
        return bool(details.reasoning_tokens) or self.completion_tokens > usage.completion_tokens


def read_response(body: bytes) -> ChatResponse | None:
    try:
        response = ChatResponse.model_validate(parse_body(body))
    except ValueError:
        return None
    return None if response.choices[0].was_aborted else response


def parse_body(body: bytes) -> Any:
    """The JSON value, or else the text. pydantic's parser would fail on half a surrogate pair."""
    text = body.decode(errors="replace")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
