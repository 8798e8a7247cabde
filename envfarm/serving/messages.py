"""The messages and tools of a chat request, as clients send them and as a responder takes them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from envfarm.inputs import matching
from envfarm.policy.responder import Message

MAX_TOOLS = 512

ToolName = Annotated[str, matching(r"[\w.-]{1,128}", "1 to 128 letters, digits, _, . or -")]


class Shape(BaseModel):
    """Clients send back what other servers added to a message, so unknown keys are passed over."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)


def _text_of(content: object) -> object:
    if content is None:
        return ""
    return "\n".join(map(_part_text, content)) if isinstance(content, list) else content


def _part_text(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise ValueError(f"a part of type {kind[:40]!r} is not supported, as only text is")
    raise ValueError('each part should be {"type": "text", "text": "..."}')


Text = Annotated[str, BeforeValidator(_text_of)]


class _Invocation(Shape):
    name: str
    arguments: str


class _ToolCall(Shape):
    id: str
    type: Literal["function"] = "function"
    function: _Invocation


class SentMessage(Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[_ToolCall], Field(max_length=1024, fail_fast=True)] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None

    @model_validator(mode="after")
    def _can_be_shown(self) -> Self:
        if self.function_call or self.audio:
            raise ValueError("function_call and audio are not supported")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant's messages can have tool_calls")
        return self

    def plain(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        optional = {
            "reasoning_content": role == "assistant" and (self.reasoning_content or self.reasoning),
            "tool_calls": [call.model_dump() for call in self.tool_calls or ()],
            "tool_call_id": role == "tool" and self.tool_call_id,
        }
        return {"role": role, "content": self.content} | {k: v for k, v in optional.items() if v}


class _Function(Shape):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class SentTool(Shape):
    type: Literal["function"]
    function: _Function

    def plain(self) -> dict[str, Any]:
        function = {key: value for key, value in self.function if value not in (None, False)}
        return {"type": self.type, "function": function}
