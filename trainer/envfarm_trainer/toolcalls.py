"""Tool calls as text, in the Hermes style: a JSON object between `<tool_call>` tags."""

import json
import re
from typing import Any

from pydantic_core import from_json

from envfarm.policy.protocol import Call

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_SHAPE = f'Write {_OPEN}{{"name": "TOOL", "arguments": {{...}}}}{_CLOSE}.'
# JSON strings are stepped over, so that an argument may itself hold the tags.
_BLOCK = re.compile(
    rf'{_OPEN}(?P<body>(?:"(?:[^"\\\n]|\\.)*+"(?=\s*[,:\]}}])|(?!{_CLOSE}).)*+)(?P<end>{_CLOSE})?',
    re.DOTALL,
)


def parse(text: str) -> tuple[str, list[Call]]:
    """The prose of a turn, and its calls. Any text parses; a bad call is marked `malformed`."""
    calls = [
        _call(block["body"]) if block["end"] else _malformed(f"{_CLOSE} is missing")
        for block in _BLOCK.finditer(text)
    ]
    return _BLOCK.sub("", text).strip(), calls


def render(message: dict[str, Any]) -> str:
    """What a model would have to sample for an assistant message, whose arguments are objects."""
    functions = (call["function"] for call in message.get("tool_calls", ()))
    bodies = ({"name": f["name"], "arguments": f["arguments"]} for f in functions)
    calls = (_OPEN + json.dumps(body, ensure_ascii=False) + _CLOSE for body in bodies)
    return "\n".join(filter(None, [message["content"], *calls]))


def _call(body: str) -> Call:
    try:
        value = from_json(body, allow_inf_nan=False)
        json.dumps(value, allow_nan=False)  # 1e999 is valid JSON, but no transcript can hold it.
    except ValueError as error:
        return _malformed(f"it is not valid JSON ({error})")
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        return _malformed('it is not an object with a string "name"')
    if unknown := sorted(value.keys() - {"name", "arguments"}):
        return _malformed(f"it has the unknown key {json.dumps(unknown[0])}", name)
    if not isinstance(arguments := value.get("arguments", {}), dict):
        return _malformed('"arguments" is not an object', name)
    return Call(name, arguments)


def _malformed(cause: str, tool: str = "") -> Call:
    return Call(tool, malformed=f"The tool call was not run: {cause}. {_SHAPE}")
