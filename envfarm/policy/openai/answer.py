"""Reads a model's turn. However badly it is formed, its echo in the history is well formed."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from envfarm.inputs import encodable
from envfarm.policy.openai.complaint import Complaint
from envfarm.policy.openai.wire import ChatResponse, WireCall
from envfarm.policy.protocol import Call, Reply

Message = dict[str, Any]
Redact = Callable[[str], str]

# Servers want these back as they sent them. Some hold signatures, without which they refuse.
_REASONING = ("reasoning_content", "reasoning")
_ECHOED = (*_REASONING, "reasoning_details", "thinking_blocks", "extra_content")
# Some servers refuse an assistant's message that has neither text nor calls.
SILENCE = "(no reply)"
_SHOWN_CHARS = 300


@dataclass(frozen=True)
class Answer:
    reply: Reply
    message: Message
    """What stands for it in the history."""
    prompt_tokens: int = 0
    """0 if the server did not say."""
    cached_tokens: int = 0
    has_reasoned: bool = False
    was_cut: bool = False
    unread: Sequence[str] = ()
    """What the model wrote in place of each malformed call."""


def read_answer(response: ChatResponse, spare_ids: Iterator[str], redact: Redact) -> Answer:
    choice = response.choices[0]
    said, was_cut = choice.message, choice.finish_reason == "length"
    echoed = _echoed(said.model_extra)
    content = redact(said.content or said.refusal)
    # A server with no parser for reasoning leaves it in the text.
    thought, _, text = content.rpartition("</think>")
    given = (echoed.get(key) for key in _REASONING)
    reasoning = next((redact(each) for each in given if each and isinstance(each, str)), "")
    reasoning = reasoning or thought.strip().removeprefix("<think>").strip()
    wired = [call or WireCall() for call in said.tool_calls or ()]
    calls = [_call(call, was_cut and call is wired[-1], redact) for call in wired]
    message = {"role": "assistant", "content": content, **echoed}
    if calls:
        message["tool_calls"] = [*map(_echo, wired, calls, _ids(wired, spare_ids))]
    if not content.strip():
        message["content"] = None if calls else SILENCE
    reply = Reply(text.strip(), calls, response.completion_tokens, reasoning=reasoning)
    has_reasoned = bool(reasoning) or response.counts_reasoning
    bad = (wire.function for wire, call in zip(wired, calls, strict=True) if call.malformed)
    unread = [redact(encodable(f"{each.name or ''}({each.arguments})")) for each in bad if each]
    counts = response.prompt_tokens, response.cached_tokens
    return Answer(reply, message, *counts, has_reasoned, was_cut, unread)


def read_unparsed(complaint: Complaint, redact: Redact) -> Answer:
    """Trying again until the server can parse one would hide the model's mistakes."""
    text, cause = redact(complaint.unparsed or ""), redact(complaint.message)[:_SHOWN_CHARS]
    call = Call("", malformed=f"the server could not read your reply: {cause}")
    return Answer(Reply(text, [call]), {"role": "assistant", "content": text.strip() or SILENCE})


def _call(call: WireCall, was_cut: bool, redact: Redact) -> Call:
    if not (call.function and call.function.name):
        return Call("", malformed="the call names no tool.")
    name, given = redact(call.function.name), call.function.arguments
    try:
        text = given if isinstance(given, str) else "" if given is None else json.dumps(given)
        # Servers send nothing for a call with no arguments.
        args = from_json(redact(text if was_cut else text.strip() or "{}").encode())
        json.dumps(args, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        cause = "your reply was cut off at its limit on tokens" if was_cut else error
        return Call(name, malformed=f"the arguments are not valid JSON: {cause}.")
    if not isinstance(args, dict):
        return Call(name, malformed="the arguments should be one JSON object.")
    return Call(name, args)


def _ids(calls: list[WireCall], spare_ids: Iterator[str]) -> list[str]:
    """Ids are the server's work, so one that is missing or repeated is not held against a model."""
    ids: dict[str, None] = {}
    for call in calls:
        chosen = call.id
        while not chosen or chosen in ids:
            chosen = next(spare_ids)
        ids[chosen] = None
    return list(ids)


def _echo(wired: WireCall, call: Call, call_id: str) -> Message:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", call.tool[:64]) or "unnamed"
    function = {"name": name, "arguments": json.dumps(call.args, ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function, **_echoed(wired.model_extra)}


def _echoed(fields: dict[str, Any] | None) -> Message:
    found = {key: value for key in _ECHOED if (value := (fields or {}).get(key)) is not None}
    return {key: encodable(v) if isinstance(v, str) else v for key, v in found.items()}
