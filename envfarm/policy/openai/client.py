"""`openai:MODEL` as a model that graders can ask."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from envfarm.config import ModelConfig
from envfarm.errors import InputError, ModelError
from envfarm.policy.chat import TOP_LOGPROBS, Completion, PromptRefused, PromptTooLong, Token
from envfarm.policy.openai.dialect import Request, concede, concession_for
from envfarm.policy.openai.endpoint import Endpoint, Rejected
from envfarm.policy.openai.wire import ChatResponse

_PROBE_TOKENS = 16
_MAX_PADDING_TOKENS = 1 << 20


class OpenAIChat:
    def __init__(self, argument: str, config: ModelConfig) -> None:
        if not argument:
            raise InputError("spec: needs the server's name for a model, as in openai:MODEL")
        self._model = argument
        self._config = config
        self._endpoint = Endpoint(config)
        self._concessions: set[str] = set()
        self.usage = self._endpoint.usage

    async def open(self) -> None:
        await self._endpoint.open()

    async def close(self) -> None:
        await self._endpoint.close()

    async def complete(
        self,
        messages: Sequence[Mapping[str, str]],
        *,
        schema: Mapping[str, Any] | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        logprobs: bool = False,
    ) -> Completion:
        request: Request = {"messages": [dict(message) for message in messages]}
        request |= {"temperature": temperature, "seed": seed}
        if logprobs:
            request |= {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
        if schema is not None and self._config.send_schema:
            strict = {"name": "reply", "strict": True, "schema": dict(schema)}
            request["response_format"] = {"type": "json_schema", "json_schema": strict}
        response = await self.send(request)
        if response.choices[0].finish_reason == "length":
            raise await self._unfinished(request, response)
        return self._completion(response, logprobs)

    async def send(self, request: Request) -> ChatResponse:
        """Sends any chat request, in the form that this model takes. `None` leaves a key out."""
        request = {"model": self._model, "max_tokens": self._config.max_tokens} | request
        request = {key: value for key, value in request.items() if value is not None}
        concessions = set(self._concessions)
        while True:
            request = concede(request, concessions)
            try:
                response = await self._endpoint.post(request | self._config.extra_body)
            except Rejected as rejection:
                concessions.add(_answer_to(rejection, request))
            else:
                # Kept only now, as an error may name a parameter just by quoting the request.
                self._concessions |= concessions
                return response

    def _completion(self, response: ChatResponse, logprobs: bool) -> Completion:
        choice, redact = response.choices[0], self._endpoint.address.redact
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
        return ModelError(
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
            await self.send(request | {"messages": messages, "max_tokens": _PROBE_TOKENS})
        except PromptTooLong:
            return True
        except PromptRefused:
            pass
        return False


def _answer_to(rejection: Rejected, request: Request) -> str:
    """The concession to try next. Raises if there is none."""
    complaint = rejection.complaint
    if complaint.too_long:
        raise PromptTooLong(str(rejection)) from None
    if limit := complaint.exceeded_limit:
        raise ModelError(f"{rejection}; raise {limit}, or lower the rubric's max_bytes") from None
    if complaint.filtered:
        raise PromptRefused(str(rejection)) from None
    if concession := concession_for(complaint, request):
        return concession
    raise ModelError(str(rejection)) from None
