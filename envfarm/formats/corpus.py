"""Loads mid-training data: JSONL rows, source files, folders of both, and generators of rows."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    JsonValue,
    TypeAdapter,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from envfarm.errors import InputError
from envfarm.inputs import read_jsonl, read_text, unreadable, validate
from envfarm.plugins import describe_crash, is_file_reference, load_reference
from envfarm.policy.learning import Corpus

# What counts inside a folder. A file that is named outright counts whatever its suffix.
_SUFFIXES = frozenset(
    {".c", ".cc", ".cpp", ".cs", ".css", ".go", ".h", ".hpp", ".html", ".java", ".js", ".jsonl"}
    | {".jsx", ".kt", ".lua", ".md", ".php", ".py", ".rb", ".rs", ".rst", ".scala", ".sh", ".sql"}
    | {".swift", ".toml", ".ts", ".tsx", ".txt", ".yaml", ".yml"}
)


def _encodable(text: str) -> str:
    text.encode()  # A lone surrogate raises here, where its row is still known.
    return text


def _from_json_text(value: Any) -> Any:
    """Columnar data sets keep nested values as JSON in a string."""
    return from_json(value, allow_inf_nan=False) if isinstance(value, str) else value


_Text = Annotated[str, AfterValidator(_encodable)]
_Object = Annotated[dict[str, JsonValue], BeforeValidator(_from_json_text)]


# Data sets carry ids, sources and scores, so these models ignore the keys that they do not use.
class _Function(BaseModel, allow_inf_nan=False):
    name: str = Field(min_length=1)
    arguments: _Object = Field(default_factory=dict)


class _Parameters(BaseModel):
    properties: dict[str, dict[str, JsonValue]] = Field(default_factory=dict)
    required: list[str] = Field(default_factory=list)


class _Definition(BaseModel):
    name: _Text = Field(min_length=1)
    description: _Text = ""
    parameters: _Parameters = _Parameters()


class _Tool(BaseModel):
    function: _Definition


_TOOLS = TypeAdapter(list[_Tool])


class _ToolCall(BaseModel):
    type: Literal["function"] = "function"
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: _Text = ""
    reasoning_content: _Text | None = None
    tool_calls: list[_ToolCall] | None = None
    weight: Literal[0, 1] | None = None
    """An assistant's message with 0 is only context."""

    @field_validator("content", mode="before")
    @classmethod
    def _from_parts(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return "" if value is None else value
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
            raise ValueError("only text parts are supported")
        return "".join(part["text"] for part in value)

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant message can have tool_calls")
        if "content" not in self.model_fields_set and not self.tool_calls:
            raise ValueError("content: required, but missing")
        return self


class _Row(BaseModel):
    text: _Text | None = None
    messages: list[_Message] | None = None
    tools: Annotated[list[_Object] | None, BeforeValidator(_from_json_text)] = None

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]]:
        """They stay as written, since a template shows their keys in that order."""
        wrapped = [
            tool if "function" in tool else {"type": "function", "function": tool}
            for tool in tools or ()
        ]
        _TOOLS.validate_python(wrapped)
        return wrapped

    @model_validator(mode="after")
    def _is_text_or_transcript(self) -> Self:
        if (self.text is None) == (self.messages is None):
            raise ValueError("a row needs either 'text' or 'messages'")
        if self.messages is not None:
            roles = [message.role for message in self.messages if message.role != "system"]
            if "assistant" not in roles:
                raise ValueError("messages: no assistant message to learn from")
            if roles[0] != "user":
                raise ValueError("messages: a user message must come first, after any system one")
        return self


def load_corpus(sources: Sequence[str]) -> Corpus:
    """In the result, `content` is always a string and a call's `arguments` always an object.

    A row's `tools` are under that key of its first message.
    """
    corpus = Corpus(texts=[], transcripts=[])
    for source in sources:
        before = len(corpus.texts) + len(corpus.transcripts)
        for place, data in _rows(source):
            row = validate(_Row, data, place)
            if row.messages:
                messages = [message.model_dump(exclude_none=True) for message in row.messages]
                if row.tools:
                    messages[0]["tools"] = row.tools
                corpus.transcripts.append(messages)
            elif row.text and row.text.strip():
                corpus.texts.append(row.text)
        if len(corpus.texts) + len(corpus.transcripts) == before:
            raise InputError(f"{source}: holds no text and no transcripts")
    return corpus


def _rows(source: str) -> Iterator[tuple[str, Any]]:
    if is_file_reference(source):
        yield from _generated(source)
        return
    for path in _files(source) if os.path.isdir(source) else [Path(source)]:
        if path.suffix.lower() == ".jsonl":
            yield from read_jsonl(path)
        else:
            yield str(path), {"text": read_text(path)}


def _generated(reference: str) -> Iterator[tuple[str, Any]]:
    generate = load_reference(reference)
    try:
        for number, row in enumerate(generate(), 1):
            yield f"{reference}: row {number}", row
    except (Exception, SystemExit) as error:
        raise InputError(f"{reference}: {describe_crash(error)}") from None


def _files(folder: str) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise unreadable(Path(error.filename), error)

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if path.suffix.lower() in _SUFFIXES and path.is_file())
