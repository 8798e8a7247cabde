"""Answers that must be JSON of a schema, or a call of a tool. llguidance bars all other tokens."""

import asyncio
import json
from dataclasses import dataclass, replace
from typing import Any

from envfarm.policy.protocol import Call, Reply
from envfarm.policy.responder import ChatRequest, Decoding, Listener, Piece, Refusal, Response
from envfarm_trainer.completion import Completion
from envfarm_trainer.serving.answering import read_as, speller_of, unsupported, verbatim
from envfarm_trainer.source import TokenSource
from envfarm_trainer.syntaxes import Hermes, Syntax
from envfarm_trainer.toolcalls import END_THINK

# Given free whitespace, a small model writes nothing else.
LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_NAME = '{"name": '


@dataclass(frozen=True)
class Constraint:
    param: str
    grammar: str
    opening: str
    """What is put in the model's mouth first."""
    syntax: Syntax | None = None
    """If the answer is a call."""

    async def answer(
        self, source: TokenSource, turn: Completion, decoding: Decoding, listener: Listener | None
    ) -> Response:
        from llguidance import LLMatcher

        speller = await speller_of(source)
        turn.matcher = await asyncio.to_thread(LLMatcher, speller, self.grammar, log_level=0)
        self._check(turn)

        def without_text(piece: Piece) -> None:
            assert listener
            listener(replace(piece, text=""))

        heard = listener and (without_text if self.syntax else listener)
        raw = await verbatim(source, turn, decoding, heard)
        self._check(turn)
        if self.syntax and turn.stopped and (calls := self.syntax.calls_in(raw.reply.text)):
            return read_as(raw, Reply(calls=calls))
        return raw

    def _check(self, turn: Completion) -> None:
        if turn.matcher and turn.matcher.is_error():
            cause = turn.matcher.get_error().partition("\n")[0][:300]
            raise Refusal(f"{self.param}: cannot follow it: {cause}", "invalid_value", self.param)


def of(request: ChatRequest, source: TokenSource) -> Constraint | None:
    """Raises `Refusal` for what cannot be promised."""
    if not request.required:
        if request.schema is None:
            return None
        if request.tools:
            raise unsupported("response_format", 'with tools, it needs tool_choice "none"')
    param = "tool_choice" if request.required else "response_format"
    if not source.embedded:
        raise unsupported(param, "only an hf: policy can be held to a schema or a call")
    # There is no reasoning before it, as the grammar holds from the first token.
    opening = f"\n{END_THINK}\n\n" * source.chat.opens_reasoning
    if request.required:
        return _a_call(request, source.chat.syntax, opening)
    return Constraint(param, f"start: {_json(request.schema or {})}", opening)


def _a_call(request: ChatRequest, syntax: Syntax, opening: str) -> Constraint:
    """A model that does not write its calls in JSON is made to, this once."""
    marker, found, rest = syntax.write([Call("")]).partition(_NAME)
    if not found:
        syntax, marker, rest = Hermes(), "", '"", "arguments": {}'
    functions = {tool["function"]["name"]: tool["function"] for tool in request.tools}
    choices = []
    for name in dict.fromkeys(request.required):
        head = _NAME + json.dumps(name, ensure_ascii=False) + rest[2:].partition("{}")[0]
        schema = functions[name].get("parameters") or {"additionalProperties": False}
        choices.append(f'{json.dumps(head)} {_json(schema | {"type": "object"})} "}}"')
    return Constraint("tool_choice", f"start: {' | '.join(choices)}", opening + marker, syntax)


def _json(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": LAYOUT})
