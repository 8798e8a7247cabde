"""Teaches tools in ordinary turns, to a model whose template does not.

The wording is tuned on SmolLM2-135M-Instruct. Such a model follows no description, but it does
follow its own earlier turns, and an example just before its next.
"""

import json
from collections.abc import Sequence
from typing import Any

from envfarm.policy.protocol import Call
from envfarm_trainer.chat.template import Message, Tools
from envfarm_trainer.syntaxes import Syntax

_PRACTICE = {
    "See what the notes say.": [
        (Call("list_dir", {"path": "."}), "notes.txt"),
        (Call("read_file", {"path": "notes.txt"}), "1\tAll is well."),
        (Call("submit"), "Submitted."),
    ],
    '`parse_size(text)` in `sizes.py` should accept "2 kB". Check whether it does.': [
        (Call("read_file", {"path": "sizes.py"}), "1\tdef parse_size(text):\n2\t    return 2000"),
        (Call("shell", {"command": "python3 -m unittest"}), "OK"),
        (Call("submit"), "Submitted."),
    ],
}
_BY_NAME = {"path": "README.md", "command": "ls"}
_BY_TYPE = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}
_NOISE = {"description", "title", "minLength", "maxLength"}


def teach(messages: Sequence[Message], tools: Tools, syntax: Syntax) -> list[Message]:
    """The opening messages, with the tools in the system prompt and a practice before the task."""
    functions = {tool["function"]["name"]: tool["function"] for tool in tools}
    system = [message["content"] for message in messages if message["role"] == "system"]
    system += [
        "Each of your replies ends with a tool call, on a line of its own. Values are JSON."
        " The tools, each with an example:",
        *(_describe(function, syntax) for function in functions.values()),
    ]
    practice = {
        task: [step for step in steps if _fits(step[0], functions.get(step[0].tool))]
        for task, steps in _PRACTICE.items()
    }
    # One that could only be submitted at once would teach just that.
    practice = {task: steps for task, steps in practice.items() if len(steps) > 1}
    firsts = (steps[0][0] for steps in practice.values())
    first = syntax.write([next(firsts, _example(tools[0]["function"]))])
    reminder = f"Reply with a tool call. You could start with: {first}"
    taught: list[Message] = [{"role": "system", "content": "\n\n".join(system)}]
    for task, steps in practice.items():
        heard = f"Practice task, with files of its own: {task}\n\n{reminder}"
        for call, output in steps:
            taught += [_user(heard), {"role": "assistant", "content": syntax.write([call])}]
            heard = results([output])
    rest = [message for message in messages if message["role"] != "system"]
    return [*taught, _user("Your real task:"), *rest, _user(reminder)]


def offer(messages: Sequence[Message], tools: Tools, syntax: Syntax) -> list[Message]:
    """For another's agent, which has rules of its own: only the tools and how to call them."""
    system = [message["content"] for message in messages[:1] if message["role"] == "system"]
    rule = "To call a tool, write the call on a line of its own. Values are JSON."
    described = (_describe(tool["function"], syntax) for tool in tools)
    text = "\n\n".join([*system, f"{rule} The tools, each with an example:", *described])
    return [{"role": "system", "content": text}, *messages[len(system) :]]


def results(outputs: Sequence[str]) -> str:
    """The user turn that answers a turn's calls."""
    return f"{labelled(outputs)}\n\nReply with a tool call. Submit when the task is done."


def labelled(outputs: Sequence[str]) -> str:
    if len(outputs) == 1:
        return f"Output:\n{outputs[0]}"
    return "\n\n".join(f"Output of call {n}:\n{text}" for n, text in enumerate(outputs, 1))


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _parameters(function: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    schema = function.get("parameters") or {}
    given = (schema.get("properties") or {}).items()  # `true` is a schema too.
    properties = {name: each if isinstance(each, dict) else {} for name, each in given}
    return properties, schema.get("required") or []


def _fits(call: Call, function: dict[str, Any] | None) -> bool:
    if function is None:
        return False
    properties, required = _parameters(function)
    return set(required) <= call.args.keys() <= properties.keys()


def _example(function: dict[str, Any]) -> Call:
    properties, required = _parameters(function)
    values = {name: _value(name, properties.get(name, {})) for name in required}
    return Call(function["name"], values)


def _value(name: str, schema: dict[str, Any]) -> Any:
    if isinstance(choices := schema.get("enum"), list) and choices:
        return choices[0]
    return _BY_TYPE.get(str(schema.get("type")), _BY_NAME.get(name, "text"))


def _describe(function: dict[str, Any], syntax: Syntax) -> str:
    properties, required = _parameters(function)
    lines, needed = [function.get("description", "")], set(required)
    for name, schema in properties.items():
        facts = [f"{key} {json.dumps(value)}" for key, value in schema.items() if key not in _NOISE]
        facts += ["optional"] * (name not in needed)
        lines.append(f"- {name} ({', '.join(facts)}) {schema.get('description', '')}".rstrip())
    if shared := (function.get("parameters") or {}).get("$defs"):
        lines.append(f"$defs: {json.dumps(shared)}")
    return "\n".join([*filter(None, lines), syntax.write([_example(function)])])
