"""An agent program's thread, forwarded to the run's server.

Each request is built here from named fields, and no word of a server's error goes back.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from envfarm.episode import Segment
from envfarm.errors import PolicyError
from envfarm.policy.openai.answer import Answer
from envfarm.policy.openai.dialect import Request
from envfarm.policy.openai.served import ServedModel, Unanswered
from envfarm.policy.openai.wire import estimate_tokens
from envfarm.policy.protocol import Reply
from envfarm.policy.responder import ChatRequest, Message, Refusal, Response
from envfarm.policy.service import Spending
from envfarm.policy.threads import Draft, checked, context_full
from envfarm.policy.window import NoRoom

_MOST_STOPS = 4  # OpenAI's limit. The rest are found in the answer.
# Servers answer 403 to what their moderation flags, and 500 when a chat template raises.
_MAY_BLAME_THE_REQUEST = (400, 403, 422, 500)
_PROBE = {"role": "user", "content": "Say OK."}
_PROBE_FUNCTION = {"name": "wait", "parameters": {"type": "object", "properties": {}}}
_PROBE_TOOL = {"type": "function", "function": _PROBE_FUNCTION}
_PROBE_TOKENS = 256


class ForwardedThread:
    def __init__(self, model: ServedModel, max_tokens: int) -> None:
        self.tokens = 0
        self._shared = model
        # An error may quote the guest, whose words must not set a limit for other episodes.
        self._model = model.apart()
        self._max_tokens = max_tokens
        self._messages: list[Message] = []
        """Its answers are as the server wants them back, with any signatures."""

    async def answer(self, request: ChatRequest) -> Draft:
        heard = [*map(_message, request.messages)]
        sent = {"messages": self._messages + heard, **checked(_options(request), self._max_tokens)}
        used = (self.tokens or estimate_tokens(request.tools)) + estimate_tokens(heard)
        room = partial(self._room, used, request.decoding.max_tokens)
        try:
            answer = await self._ask(sent, used, room)
        except NoRoom:
            raise context_full(self._limit) from None
        whole, said = self._read(answer)
        used = answer.prompt_tokens or used
        # Reasoning that the server keeps to itself is sampled, but takes no room afterwards.
        tokens = used + min(whole.sampled_tokens, 2 * estimate_tokens(said))

        def keep() -> None:
            self._messages += [*heard, said]
            self.tokens = tokens

        ids = [call["id"] for call in said.get("tool_calls", ())]
        response = Response(whole, ids, "tool_calls" if ids else "stop", used)
        response = replace(response, finish="length") if answer.was_cut else response
        return Draft(_stopped(response, request.decoding.stop), whole, keep, tokens)

    def segments(self) -> list[Segment]:
        return []

    def release(self) -> None:
        pass

    async def _ask(self, request: Request, used: int, room: Callable[[], int]) -> Answer:
        """A request is to blame if the server fails it, answers one of ours, and fails it again."""
        for is_suspect in (False, True):
            try:
                return await self._model.ask(request, used, room)
            except Unanswered as failure:
                if failure.status not in _MAY_BLAME_THE_REQUEST:
                    self._shared.bad_setting = self._model.bad_setting or self._shared.bad_setting
                    raise
            except asyncio.CancelledError:  # The server may bill for it all the same.
                self._model.meter.add(Spending(prompt_tokens=used, estimated=1))
                raise
            if not is_suspect:
                await self._probe(with_tools=bool(request["tools"]))
        raise Refusal("The model's server does not take this request.", "invalid_request")

    async def _probe(self, with_tools: bool) -> None:
        request = {"messages": [_PROBE], "tools": [_PROBE_TOOL] if with_tools else None}
        try:
            await self._shared.ask(request, estimate_tokens(request), lambda: _PROBE_TOKENS)
        except NoRoom as error:
            raise PolicyError(str(error)) from None

    @property
    def _limit(self) -> int:
        return min(self._max_tokens, self._model.context_tokens)

    def _room(self, used: int, wanted: int | None) -> int:
        if used >= self._limit:
            raise context_full(self._limit)
        return min(self._limit - used, self._model.turn_tokens, wanted or self._limit)

    def _read(self, answer: Answer) -> tuple[Reply, Message]:
        """A malformed call becomes text, as it is from a model that we sample."""
        reply, said = answer.reply, dict(answer.message)
        if answer.unread:
            reply = replace(reply, text="\n".join([reply.text, *answer.unread]).strip())
            said["content"] = reply.text
        echoes = zip(said.pop("tool_calls", ()), reply.calls, strict=False)
        redact = self._model.redact
        calls = [echo | {"id": redact(echo["id"])} for echo, call in echoes if not call.malformed]
        return reply, said | ({"tool_calls": calls} if calls else {})


def _stopped(response: Response, stops: Sequence[str]) -> Response:
    """Some models take no stop strings."""
    reply = response.reply
    if places := [place for stop in stops if (place := reply.text.find(stop)) >= 0]:
        cut = replace(reply, text=reply.text[: min(places)], calls=())
        return replace(response, reply=cut, call_ids=(), finish="stop")
    return response


def _options(request: ChatRequest) -> Request:
    if request.decoding.logprobs is not None:
        raise Refusal("logprobs: not supported", "unsupported_parameter", "logprobs")
    functions = [tool["function"] for tool in request.tools]
    if any(not reference.startswith("#") for reference in _references([functions, request.schema])):
        raise Refusal("A schema may refer only to its own parts.", "invalid_value")
    keys = ("name", "description", "parameters", "strict")
    tools = [{"type": "function", "function": _only(keys, function)} for function in functions]
    return {
        "tools": tools or None,
        "tool_choice": _choice(request.required),
        "parallel_tool_calls": False if tools and not request.parallel else None,
        "response_format": _format(request.schema),
        "stop": request.decoding.stop[:_MOST_STOPS] or None,
        "seed": request.decoding.seed,
    }


def _choice(required: Sequence[str]) -> object:
    if len(required) == 1:
        return {"type": "function", "function": {"name": required[0]}}
    return "required" if required else None


def _format(schema: dict[str, Any] | None) -> object:
    if schema == {"type": "object"}:
        return {"type": "json_object"}
    named = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    return None if schema is None else named


def _references(value: object) -> Iterator[str]:
    """A server that builds a grammar may fetch what a schema refers to."""
    if isinstance(value, dict):
        keys = ("$ref", "$dynamicRef", "$recursiveRef")
        yield from (value[key] for key in keys if isinstance(value.get(key), str))
        value = [*value.values()]
    for item in value if isinstance(value, list) else ():
        yield from _references(item)


def _message(message: Message) -> Message:
    sent = _only(("role", "content", "reasoning_content", "tool_call_id"), message)
    if calls := message.get("tool_calls"):
        functions = (_only(("name", "arguments"), call["function"]) for call in calls)
        sent["tool_calls"] = [
            {"id": call["id"], "type": "function", "function": function}
            for call, function in zip(calls, functions, strict=True)
        ]
        sent["content"] = sent.get("content") or None
    return sent


def _only(keys: Sequence[str], fields: dict[str, Any]) -> dict[str, Any]:
    return {key: fields[key] for key in keys if key in fields}
