"""Turns a request's body into what a responder is asked. Only a guest's parameters are dropped."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_core import from_json

from envfarm.inputs import explain
from envfarm.policy.responder import ChatRequest, Decoding, Refusal, TextRequest
from envfarm.serving.messages import MAX_TOOLS, SentMessage, SentTool, Shape, Text

MAX_MESSAGES = 10_000
MAX_CHOICES = 128
# The sampler's thread encodes it for each choice, while no turn advances. A byte can be a token.
MAX_PREDICTED_BYTES = 500_000

_TEXT_TOKENS = 16  # OpenAI's default for /v1/completions.
_WITHOUT_EFFECT = {
    *("metadata", "service_tier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
}
# Many clients always send these, with the values that change nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "logit_bias": [{}],
    "top_k": [0, -1],
    "min_p": [0],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "modalities": [["text"]],
}

# An agent that went on without its tools would be scored as if the model had called none.
_OLD_TOOLS = {"functions", "function_call"}

_Tokens = Annotated[int, Field(ge=1, le=10**9)]
_Likeliest = Annotated[int, Field(ge=0, le=20)]


class _StreamOptions(Shape):
    include_usage: bool | None = None


class _Prediction(Shape):
    type: Literal["content"]
    content: Text


class Body(Shape):
    ID_PREFIX: ClassVar[str]

    model: str = ""
    user: Any = ""
    safety_identifier: Any = ""
    store: bool = True
    prediction: _Prediction | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    max_tokens: _Tokens | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]],
        Field(max_length=16, fail_fast=True),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = Field(default_factory=list)

    @property
    def asker(self) -> str:
        return str(self.user or self.safety_identifier)

    @classmethod
    def parse(cls, data: bytes, is_lenient: bool = False) -> Self:
        """With `is_lenient`, unknown keys are passed over."""
        try:
            sent = from_json(data, allow_inf_nan=False)  # It refuses nesting deeper than 200.
        except ValueError as error:
            raise Refusal(f"the body is not valid JSON: {error}", "invalid_json") from None
        if not isinstance(sent, dict):
            raise Refusal("the body should be a JSON object", "invalid_json")
        given = {key: value for key, value in sent.items() if value is not None}
        unknown = given.keys() - cls.model_fields.keys() - _WITHOUT_EFFECT
        for key in unknown & _OLD_TOOLS if is_lenient else unknown:
            if given[key] not in _NEUTRAL.get(key, ()):
                raise Refusal(f"{key[:80]}: not supported", "unsupported_parameter", key[:80])
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            param, _, cause = explain(cls, error).partition(": ")
            raise _invalid(param, cause.replace("a table", "an object")) from None

    def _decodings(
        self, max_tokens: int | None, logprobs: int | None, prompts: int = 1
    ) -> list[Decoding]:
        """No two choices share a seed, even in different requests. The first has the client's."""
        seeds = [
            None if self.seed is None else self.seed % 2**64 + (i << 64) for i in range(self.n)
        ]
        text = self.prediction.content if self.prediction else ""
        if len(text.encode()) * self.n * prompts > MAX_PREDICTED_BYTES:
            cause = f"has over {MAX_PREDICTED_BYTES:,} bytes, counting it for each choice"
            raise _invalid("prediction", cause)
        shared = Decoding(max_tokens, self.temperature, self.top_p, tuple(self.stop))
        shared = replace(shared, logprobs=logprobs, prediction=text, store=self.store)
        return [replace(shared, seed=seed) for seed in seeds]


class ChatBody(Body):
    ID_PREFIX = "chatcmpl"

    messages: list[SentMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[SentTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: Any = None
    max_completion_tokens: _Tokens | None = None
    logprobs: bool = False
    top_logprobs: _Likeliest = 0

    def requests(self) -> list[ChatRequest]:
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise _invalid("max_tokens", "differs from max_completion_tokens; give one of them")
        if self.top_logprobs and not self.logprobs:
            raise _invalid("top_logprobs", "needs logprobs to be true")
        messages = [message.plain() for message in self.messages]
        tools = [] if self.tool_choice == "none" else [tool.plain() for tool in self.tools]
        required, schema = self._required(), self._schema()
        logprobs = self.top_logprobs if self.logprobs else None
        return [
            ChatRequest(messages, tools, decoding, required, self.parallel_tool_calls, schema)
            for decoding in self._decodings(next(iter(limits), None), logprobs)
        ]

    def _required(self) -> list[str]:
        names = [tool.function.name for tool in self.tools]
        match self.tool_choice:
            case "auto" | "none":
                return []
            case "required" if names:
                return names
            case {"type": "function", "function": {"name": str(name)}} if name in names:
                return [name]
        cause = 'should be "auto" or "none", or with tools "required" or one of their functions'
        raise _invalid("tool_choice", cause)

    def _schema(self) -> dict[str, Any] | None:
        match self.response_format:
            case None | {"type": "text"}:
                return None
            case {"type": "json_object"}:
                return {"type": "object"}
            case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                return schema
        cause = "should be of type text or json_object, or json_schema with a schema"
        raise _invalid("response_format", cause)


class TextBody(Body):
    ID_PREFIX = "cmpl"

    prompt: Any
    logprobs: _Likeliest | None = None

    def requests(self) -> list[TextRequest]:
        prompts = [self.prompt] if _is_prompt(self.prompt) else self.prompt
        if not (isinstance(prompts, list) and prompts and all(map(_is_prompt, prompts))):
            raise _invalid("prompt", "should be text or token ids, or a list of those; none empty")
        if len(prompts) * self.n > MAX_CHOICES:
            raise _invalid("prompt", f"with n, makes more than {MAX_CHOICES} choices")
        decodings = self._decodings(self.max_tokens or _TEXT_TOKENS, self.logprobs, len(prompts))
        return [TextRequest(prompt, decoding) for prompt in prompts for decoding in decodings]


def _is_prompt(value: Any) -> bool:
    is_ids = isinstance(value, list) and set(map(type, value)) == {int}
    return is_ids or (isinstance(value, str) and bool(value))


def _invalid(param: str, cause: str) -> Refusal:
    return Refusal(f"{param}: {cause}", "invalid_value", param)
