"""The client that the policy and the graders' models share, and the latter."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from envfarm.config.api import ModelConfig, ServerConfig
from envfarm.errors import InputError, ModelError
from envfarm.policy.chat import (
    TOP_LOGPROBS,
    Completion,
    PromptRefused,
    PromptTooLong,
    ReplyCutOff,
    Token,
)
from envfarm.policy.openai.dialect import Request, concede, concession_for, lasting
from envfarm.policy.openai.endpoint import Endpoint, Rejected
from envfarm.policy.openai.wire import ChatResponse

_PROBE_TOKENS = 16
_MAX_PADDING_TOKENS = 1 << 20


class Client(Endpoint):
    """Asks one model, in the form that this model takes."""

    def __init__(self, model: str, config: ServerConfig) -> None:
        super().__init__(config)
        self._model = model
        self._concessions: set[str] = set()

    async def send(self, request: Request) -> ChatResponse:
        """`None` leaves a key out. Raises `Rejected` once no concession is left to try."""
        request = {key: value for key, value in request.items() if value is not None}
        request, concessions = {"model": self._model} | request, set(self._concessions)
        asked, extra = request, dict(self._config.extra_body)
        if "tool_choice" in request:
            extra.pop("tool_choice", None)
        while True:
            request = concede(request, concessions)
            try:
                response = await self.post(request | extra)
            except Rejected as rejection:
                if (concession := concession_for(rejection.complaint, request)) is None:
                    raise
                concessions.add(concession)
            else:
                # Kept only now, as an error may name a parameter just by quoting the request.
                self._concessions |= lasting(concessions - self._concessions, asked)
                return response


class OpenAIChat:
    """`openai:MODEL` as a model that graders can ask."""

    def __init__(self, argument: str, config: ModelConfig) -> None:
        if not argument:
            raise InputError("spec: needs the server's name for a model, as in openai:MODEL")
        self._config = config
        self._client = Client(argument, config)
        self.usage = self._client.usage

    async def open(self) -> None:
        await self._client.open()

    async def close(self) -> None:
        await self._client.close()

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
        request: Request = {"messages": [dict(message) for message in messages]}
        request |= {"temperature": temperature, "seed": seed}
        if logprobs:
            request |= {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
        if schema is not None and self._config.send_schema:
            strict = {"name": "reply", "strict": True, "schema": dict(schema)}
            request["response_format"] = {"type": "json_schema", "json_schema": strict}
        if prediction and self._config.send_prediction:
            request["prediction"] = {"type": "content", "content": prediction}
        response = await self._send(request)
        if response.choices[0].finish_reason == "length":
            raise await self._unfinished(request, response)
        return self._completion(response, logprobs)

    async def _send(self, request: Request) -> ChatResponse:
        try:
            return await self._client.send({"max_tokens": self._config.max_tokens} | request)
        except Rejected as rejection:
            raise _for_a_grader(rejection) from None

    def _completion(self, response: ChatResponse, logprobs: bool) -> Completion:
        choice, redact = response.choices[0], self._client.address.redact
        if choice.message.refusal or choice.finish_reason == "content_filter":
            cause = " ".join(redact(choice.message.refusal)[:200].split()) or "content filter"
            raise PromptRefused(f"it declined to answer: {cause}")
        tokens = [
            Token(at.token, {c.token: c.logprob for c in [*(at.top_logprobs or ()), at]})
            for at in (choice.logprobs.content if logprobs and choice.logprobs else ())
        ]
        return Completion(redact(choice.message.content), tokens)

    async def _unfinished(self, request: Request, response: ChatResponse) -> ModelError:
        """The prompt is to blame only if it took most of a context that is proven full."""
        tokens = response.completion_tokens
        is_short = tokens < min(response.prompt_tokens, self._config.max_tokens or math.inf)
        if is_short and await self._overflows(request, tokens):
            return PromptTooLong(f"its context was full after {tokens} tokens of reply")
        return ReplyCutOff(
            "its reply was cut off; raise the model's max_tokens, or the server's limit on a reply"
        )

    async def _overflows(self, request: Request, reply_tokens: int) -> bool:
        """A full context and a cap on replies both end in `length`.

        Only the first makes the server refuse a prompt that is longer by the size of the reply.
        """
        *earlier, last = request["messages"]
        padding = " x" * min(reply_tokens + _PROBE_TOKENS, _MAX_PADDING_TOKENS)
        messages = [*earlier, last | {"content": last["content"] + padding}]
        try:
            await self._send(request | {"messages": messages, "max_tokens": _PROBE_TOKENS})
        except PromptTooLong:
            return True
        except PromptRefused:
            pass
        return False


def _for_a_grader(rejection: Rejected) -> ModelError:
    complaint = rejection.complaint
    if complaint.too_long:
        return PromptTooLong(str(rejection))
    if limit := complaint.exceeded_limit:
        return ModelError(f"{rejection}; raise {limit}, or lower the rubric's max_bytes")
    return (PromptRefused if complaint.filtered else ModelError)(str(rejection))
