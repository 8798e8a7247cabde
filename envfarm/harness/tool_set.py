"""Turns a `tools` list into tools, and refuses a plugin that could only fail later."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from inspect import isabstract, iscoroutinefunction, unwrap
from typing import Any

from pydantic import Field

from envfarm import plugins
from envfarm.errors import InputError
from envfarm.harness.apply.tool import Apply
from envfarm.harness.diagnostics.tool import Diagnostics
from envfarm.harness.file_tools import EditFile, ReadFile, WriteFile
from envfarm.harness.job_tools import PollJob, StopJob
from envfarm.harness.search_tools import Glob, Grep, ListDir
from envfarm.harness.shell_tool import Shell
from envfarm.harness.tool import Tool, ToolContext
from envfarm.inputs import naming, suggest

ToolSet = Mapping[str, type[Tool]]

# What the chat APIs take as the name of a function.
NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_INHERITED = "default"


class Submit(Tool):
    """End the task. The files in the workspace are then graded."""

    name = "submit"
    message: str = Field(default="", description="A short account of what was done.")

    async def run(self, context: ToolContext) -> str:
        return "Submitted."


_ALL: list[type[Tool]] = [
    *(ReadFile, WriteFile, EditFile, Apply, ListDir, Glob, Grep),
    *(Shell, PollJob, StopJob, Diagnostics, Submit),
]
BUILT_IN: ToolSet = {tool.name: tool for tool in _ALL}


def choose(entries: Sequence[str] | None, inherited: ToolSet, key: str) -> ToolSet:
    """`submit` is always there, and last. An `InputError` starts with `key`."""
    if entries is None:
        return inherited
    chosen = dict(inherited) if entries and entries[0].startswith("!") else {}
    for index, entry in enumerate(entries):
        with naming(f"{key}[{index}]"):
            if entry.startswith("!"):
                _remove(entry[1:], chosen)
            else:
                for tool in inherited.values() if entry == _INHERITED else [_load(entry)]:
                    _add(tool, chosen)
    chosen.pop(Submit.name, None)
    return chosen | {Submit.name: Submit}


def _add(tool: type[Tool], chosen: dict[str, type[Tool]]) -> None:
    if tool.name == Submit.name and tool is not Submit:
        raise InputError(f"{tool.__name__} is named 'submit', which cannot be replaced")
    if (other := chosen.setdefault(tool.name, tool)) is not tool:
        raise InputError(
            f"{other.__name__} and {tool.__name__} are both named '{tool.name}';"
            f' to replace the first, put "!{tool.name}" between them'
        )


def _remove(name: str, chosen: dict[str, type[Tool]]) -> None:
    if name == Submit.name:
        raise InputError("'submit' cannot be left out")
    if not (chosen.pop(name, None) or name in BUILT_IN):
        raise InputError(f"there is no tool '{name}' to leave out{suggest(name, chosen)}")


def _load(entry: str) -> type[Tool]:
    if entry in BUILT_IN:
        return BUILT_IN[entry]
    if ":" not in entry and entry not in (installed := plugins.registered("tools")):
        known = [_INHERITED, *BUILT_IN, *installed]
        raise InputError(f"unknown tool '{entry}'{suggest(entry, known)}")
    tool = plugins.load("tools", "tool", entry)
    if not (isinstance(tool, type) and issubclass(tool, Tool)):
        raise InputError(f"{entry} is not a subclass of envfarm.Tool")
    if fault := _fault(tool):
        raise InputError(f"{tool.__name__} {fault}")
    return tool


@cache
def _fault(tool: type[Tool]) -> str | None:
    name, seconds = getattr(tool, "name", None), tool.max_seconds
    if "name" in tool.model_fields or not (isinstance(name, str) and NAME.fullmatch(name)):
        return 'should set name = "...", with no annotation, to up to 64 letters, digits, _ and -'
    if not (isinstance(seconds, int | float) and seconds > 0):
        return "should set max_seconds to a number above 0"
    # A decorator's plain wrapper may hand on the coroutine.
    if isabstract(tool) or not any(map(iscoroutinefunction, (tool.run, unwrap(tool.run)))):
        return "should define `async def run`"
    if not (tool.__doc__ or "").strip():
        return "should have a docstring, which tells the model what it does"
    try:
        json.dumps(schema_of(tool), allow_nan=False)
    except (Exception, SystemExit) as error:
        return f"has arguments with no JSON Schema: {plugins.describe_crash(error)}"
    return None


@cache
def schema_of(tool: type[Tool]) -> dict[str, Any]:
    return tool.function_schema()
