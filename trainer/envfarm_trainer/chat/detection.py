"""Finds out what a template does with tools, roles and reasoning, by rendering stand-ins."""

import re
from contextlib import suppress
from dataclasses import dataclass

from envfarm.policy.protocol import Call
from envfarm_trainer import toolcalls
from envfarm_trainer.chat.template import REPLY, REQUEST, Message, Rejected, Template, Tools
from envfarm_trainer.chat.tiny import TINY_TEMPLATE
from envfarm_trainer.syntaxes import Granite, Hermes, Llama, Plain, Syntax

_SYNTAXES = {syntax.name: syntax for syntax in (Hermes(), Granite(), Llama(), Plain())}
_SYSTEM: Message = {"role": "system", "content": "stand-in system prompt"}
_TOOL = "stand_in_tool"
_PARAMETERS = {"text": {"type": "string", "description": "Any text."}}
_FUNCTION = {
    "name": _TOOL,
    "description": "Does nothing.",
    "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["text"]},
}
STAND_IN_TOOLS: Tools = [{"type": "function", "function": _FUNCTION}]


@dataclass(frozen=True)
class Style:
    syntax: Syntax
    reason: str
    result_role: str | None = None
    """None if the template is kept from tools, and they are taught in ordinary turns."""
    system_role: bool = True
    """If false, the system prompt goes in the first user turn."""
    system_hides_lesson: bool = False
    """The template teaches the syntax in a default system prompt, which any other replaces."""


def detect(template: Template, wanted: str) -> Style:
    if not _carries(template, "user", 1):
        raise Rejected("it does not show a user's later turn, or not as plain text")
    if template.tokenizer.chat_template == TINY_TEMPLATE and wanted in ("auto", Hermes.name):
        return Style(toolcalls.COMPACT, "the model knows its tools from mid-training", "tool")
    own = _own_style(template)
    if wanted in ("auto", own.syntax.name):
        return own
    return Style(_SYNTAXES[wanted], "set by sampling.tool_format", system_role=own.system_role)


def reasoning_prompt(template: Template) -> str:
    """The last reasoning tag in the prompt of a turn, if it has any."""
    prompt = template.text([REQUEST]).rpartition(REQUEST["content"])[2]
    tags = re.findall(f"{toolcalls.THINK}|{toolcalls.END_THINK}", prompt)
    return tags[-1] if tags else ""


def shows_reasoning(template: Template) -> bool:
    return toolcalls.END_THINK in _turn(template, REPLY | {"reasoning_content": "stand-in"})


def takes_late_system(template: Template) -> bool:
    """Whether a system message can follow a turn. Some templates refuse it, and some drop it."""
    with suppress(Rejected):
        said = template.after_a_turn([REQUEST, _SYSTEM])
        return _SYSTEM["content"] in template.decode(said)
    return False


def _own_style(template: Template) -> Style:
    plain = _SYNTAXES[Plain.name]
    if _SYSTEM["content"] not in _text(template, [_SYSTEM, REQUEST]):
        return Style(plain, "its chat template takes no system prompt", system_role=False)
    prompt = _text(template, [_SYSTEM, REQUEST], STAND_IN_TOOLS)
    if _TOOL not in prompt:
        return Style(plain, "its chat template drops the tools")
    if _SYSTEM["content"] not in prompt:
        return Style(plain, "its chat template drops the system prompt when there are tools")
    default_prompt = _text(template, [REQUEST], STAND_IN_TOOLS)
    if not (syntax := _own_syntax(template, default_prompt)):
        return Style(plain, "its chat template has a call syntax that envfarm does not read")
    if not (role := _result_role(template, syntax)):
        return Style(plain, "its chat template does not show tool output")
    hidden = _teaches(default_prompt, syntax) and not _teaches(prompt, syntax)
    return Style(syntax, "from its chat template", role, system_hides_lesson=hidden)


def _own_syntax(template: Template, prompt: str) -> Syntax | None:
    """How the template writes a call, or, if it writes none, what its prompt teaches."""
    call = Call(_TOOL, {"text": "a"})
    function = {"name": call.tool, "arguments": call.args}
    message = REPLY | {"tool_calls": [{"type": "function", "id": "a" * 9, "function": function}]}
    if _TOOL in (turn := _turn(template, message, STAND_IN_TOOLS)):
        written = (toolcalls.COMPACT, Hermes(), Granite(), Llama())
        return next((syntax for syntax in written if _writes(turn, syntax, call)), None)
    taught = next((syntax for syntax in _SYNTAXES.values() if _teaches(prompt, syntax)), None)
    # The first Granite 3 templates teach nothing, and only the tokenizer tells.
    return taught or (Granite() if Granite.markers[0] in template.controls else None)


def _result_role(template: Template, syntax: Syntax) -> str | None:
    for role in syntax.result_roles:
        with suppress(Rejected):
            if _carries(template, role, 2, STAND_IN_TOOLS):
                return role
    return None


def _writes(turn: str, syntax: Syntax, call: Call) -> bool:
    before, found, _ = _squeezed(turn).partition(_squeezed(syntax.write([call])))
    # Bare JSON would be found inside any other syntax, so it must begin a line or follow its tag.
    return bool(found) and (bool(syntax.markers) or before.endswith(("\n", "<|python_tag|>")))


def _squeezed(text: str) -> str:
    return text.replace(" ", "")


def _teaches(prompt: str, syntax: Syntax) -> bool:
    return bool(syntax.signs) and all(sign in prompt for sign in syntax.signs)


def _carries(template: Template, role: str, count: int, tools: Tools = ()) -> bool:
    """Whether messages of this role can follow a turn, and control tokens in them stay text."""

    def follow(text: str) -> list[int]:
        messages = [{"role": role, "content": f"stand-in {n}{text}."} for n in range(count)]
        return template.after_a_turn(messages, tools)

    harmless, hostile = follow(""), follow(" ".join(template.tokenizer.get_added_vocab()))
    text, controls = template.decode(harmless), set(template.controls.values())
    return (
        all(f"stand-in {n}" in text for n in range(count))
        and not any(word in text for word in (REQUEST["content"], _TOOL))
        and [t for t in harmless if t in controls] == [t for t in hostile if t in controls]
    )


def _text(template: Template, messages: list[Message], tools: Tools = ()) -> str:
    try:
        return template.text(messages, tools)
    except Rejected:
        return ""


def _turn(template: Template, message: Message, tools: Tools = ()) -> str:
    try:
        return template.turn(message, tools)
    except Rejected:
        return ""
