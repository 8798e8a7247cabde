"""The messages of a rollout that summarises, for mid-training."""

from typing import Any

from envfarm.episode import ToolCall
from envfarm.harness.summary import handovers

Message = dict[str, Any]

# The default would be half of so small a context.
SUMMARY_REQUEST = "Sum up."


def user(content: str) -> Message:
    return {"role": "user", "content": content}


def calling(call: ToolCall) -> Message:
    function = {"name": call.tool, "arguments": call.args}
    return {"role": "assistant", "tool_calls": [{"function": function}]}


def exchange(call: ToolCall) -> list[Message]:
    return [calling(call), {"role": "tool", "content": call.output}]


def ending(last: ToolCall, summary: str) -> list[Message]:
    """Of a context in which the output of `last` does not fit."""
    return [calling(last), user(SUMMARY_REQUEST), {"role": "assistant", "content": summary}]


def next_opening(instruction: str, summary: str, last: ToolCall) -> Message:
    return user(next(handovers(instruction, summary, [last]))[0])
