"""JSONL of OpenAI-style chats, a row a context.

`datasets` fixes each column's type from the start of a file. So all rows have the same keys, and
arguments and tools, whose shapes vary, are JSON text.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from envfarm.episode import Context, ToolCall, Turn
from envfarm.exports.contexts import by_context, call_id, is_a_call
from envfarm.exports.encoding import portable
from envfarm.exports.source import Source, labels

FORMAT = 1

Message = dict[str, Any]


def chats(source: Source) -> Iterator[dict[str, Any]]:
    for row in filter(source.is_trainable, source.selected()):
        if not (episode := source.dialogue(row)):
            continue
        source.count_for_training(row)
        for number, (context, turns) in enumerate(by_context(episode)):
            if turns:
                yield {
                    "format": FORMAT,
                    **labels(row),
                    "context": number,
                    "messages": [*_messages(context, turns, bool(episode.segments))],
                    "tools": _json_text(context.tools),
                }


def _messages(
    context: Context, turns: Sequence[tuple[int, Turn]], has_tokens: bool
) -> Iterator[Message]:
    if context.system:
        yield {"role": "system", "content": context.system}
    # An agent program may have changed these, or made them up.
    yield from (m | {"weight": 0} if m["role"] == "assistant" else m for m in context.opening)
    heard: list[Message] = []
    for number, turn in turns:
        if turn.is_summary:
            heard = [{"role": "user", "content": context.summary_request or ""}]
        yield from heard
        said, heard = _exchange(number, turn, has_tokens)
        yield said
    # The last calls get their answers, though no turn follows.
    yield from (message for message in heard if message["role"] == "tool")


def _exchange(number: int, turn: Turn, has_tokens: bool) -> tuple[Message, list[Message]]:
    """What the model said, and what it heard back."""
    # With `weight`, the messages of every row differ in their keys. `datasets` then keeps each one
    # as it is, where it would else make them one struct, which a late key would not fit.
    said: Message = {"role": "assistant", "content": turn.text, "weight": 1}
    heard: list[Message] = []
    if turn.reasoning:
        said["reasoning_content"] = turn.reasoning
    for place, call in enumerate(turn.tool_calls):
        output = {"role": "tool", "content": call.output}
        # A malformed call is in the text, but for an API's in our harness, which is echoed empty.
        if is_a_call(call) or not (has_tokens or turn.request is not None):
            id_ = output["tool_call_id"] = call_id(number, place)
            said.setdefault("tool_calls", []).append(_call(id_, call))
        heard += [output] if call.answered_by else []
    if turn.feedback:
        heard.append({"role": "user", "content": turn.feedback})
    return said, heard if turn.heard is None else [_with_id(number, m) for m in turn.heard]


def _with_id(number: int, message: Message) -> Message:
    rest = {key: value for key, value in message.items() if key != "call"}
    return rest | ({"tool_call_id": call_id(number, message["call"])} if "call" in message else {})


def _call(id_: str, call: ToolCall) -> dict[str, Any]:
    function = {"name": call.tool or "unnamed", "arguments": _json_text(portable(call.args))}
    return {"id": id_, "type": "function", "function": function}


def _json_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
