"""An assistant's turn as text: reasoning, prose and tool calls."""

import re
from typing import Any

from envfarm.policy.protocol import Call, Reply
from envfarm_trainer.syntaxes import Hermes, Syntax

THINK, END_THINK = "<think>", "</think>"
COMPACT = Hermes(padding="")
"""What the project's own tiny models write."""


def parse(
    text: str, syntax: Syntax = COMPACT, thinking: bool = False, with_calls: bool = True
) -> Reply:
    """Any text parses; a bad call is marked `malformed`. Without `with_calls`, calls stay prose.

    With `thinking`, the prompt has opened a reasoning block. One that is never closed runs to the
    end. Tags in a call's arguments are data, and calls in a block are only thoughts.
    """
    if thinking and not text.lstrip().startswith(THINK):
        text = THINK + text
    prose: list[str] = []
    thoughts: list[str] = []
    calls: list[Call] = []
    pattern, position = re.compile(f"(?P<think>{THINK})|{syntax.start}"), 0
    while found := pattern.search(text, position):
        prose.append(text[position : found.start()])
        if found["think"]:
            end = text.find(END_THINK, found.end())
            end = len(text) if end < 0 else end
            thoughts.append(text[found.end() : end].strip())
            position = end + len(END_THINK)
        else:
            made, position = syntax.read(text, found.end())
            calls += made
            # The transcript has no other place for what the model wrote in place of a call.
            if not with_calls or any(call.malformed for call in made):
                prose.append(text[found.start() : position])
    if not syntax.parallel:
        calls[1:] = [syntax.malformed("a turn takes one call", call.tool) for call in calls[1:]]
    return Reply(
        text=("".join(prose) + text[position:]).strip(),
        calls=calls if with_calls else [],
        reasoning="\n\n".join(filter(None, thoughts)),
    )


def render(message: dict[str, Any], syntax: Syntax = COMPACT) -> str:
    """What a model would have to sample for an assistant message, whose arguments are objects."""
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = [Call(function["name"], function["arguments"]) for function in functions]
    if len(calls) > 1 and not syntax.parallel:
        raise ValueError(f"the {syntax.name} format takes one call a turn")
    return "\n".join(filter(None, [message["content"], syntax.write(calls) if calls else ""]))
