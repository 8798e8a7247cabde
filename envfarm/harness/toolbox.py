"""One episode's tools, and what a model is told when its call is wrong."""

import json
from typing import Any

from pydantic import ValidationError

from envfarm.episode import ToolCall
from envfarm.farm.vm import VM
from envfarm.harness.plugin_calls import blaming, refusal_for, run_plugin
from envfarm.harness.tool import Tool, ToolContext, ToolError, capped
from envfarm.harness.tool_set import BUILT_IN, NAME, ToolSet, schema_of
from envfarm.harness.tool_set import Submit as Submit
from envfarm.inputs import explain, suggest
from envfarm.policy.models import Models
from envfarm.policy.protocol import Call
from envfarm.policy.scripted import AuthorsCall
from envfarm.task import Task


class Toolbox:
    def __init__(
        self, models: Models | None = None, tools: ToolSet = BUILT_IN, task: Task | None = None
    ) -> None:
        self.schemas = [schema_of(tool) for tool in tools.values()]
        self._models = models
        self._tools = tools
        self._task = task

    async def execute(self, call: Call, vm: VM, seconds_left: float) -> ToolCall:
        """Raises `HarnessError` if the tool's own code fails."""
        tools = {**self._tools, **BUILT_IN} if isinstance(call, AuthorsCall) else self._tools
        context = ToolContext(vm, seconds_left, self._models, self._task, tools.keys())
        try:
            with blaming(call.tool):
                tool = _parse(call, tools)
                run = _run_built_in if type(tool) is BUILT_IN.get(tool.name) else _run_plugin
                output = await run(tool, context)
        except ToolError as error:
            return refused(call, str(error))
        return ToolCall(tool=call.tool, args=call.args, output=output)


def refused(call: Call, reason: str) -> ToolCall:
    return ToolCall(tool=call.tool, args=call.args, output=f"Error: {capped(reason)}", failed=True)


def arguments_used(call: ToolCall) -> dict[str, Any] | None:
    """Those that a tool took, or None if the call reached no tool.

    It needs only the transcript, so a regrade finds the same without the run's plugins.
    """
    given = _given(call.args)
    if (
        call.answered_by != "harness"
    ):  # An agent program's, which fails only if it has no such tool.
        return None if call.failed else given
    if not call.failed or failed_in_a_plugin(call):
        return given
    is_unknown = call.output.startswith(f"Error: {_unknown(call.tool)}") and "\n" not in call.output
    fields = BUILT_IN[call.tool].model_fields if call.tool in BUILT_IN and not is_unknown else ()
    return {name: value for name, value in given.items() if name in fields} or None


def failed_in_a_plugin(call: ToolCall) -> bool:
    """Whether a plugin's code ran before the call failed."""
    # A complaint about an unknown argument starts with its name, which could mimic this.
    is_mimicked = any(" " in name for name in _given(call.args))
    has_run = call.output.startswith(f"Error: {_failure(call.tool)}") and not is_mimicked
    return call.failed and has_run and bool(NAME.fullmatch(call.tool))


async def _run_built_in(tool: Tool, context: ToolContext) -> str:
    try:
        return await tool.run(context)
    except (OSError, ValueError) as error:
        raise refusal_for(error, getattr(tool, "path", None)) from None


async def _run_plugin(tool: Tool, context: ToolContext) -> str:
    try:
        return await run_plugin(tool, context)
    except ToolError as error:
        raise ToolError(f"{_failure(tool.name)}{error}") from None


def _failure(name: str) -> str:
    return f"{name} failed: "


def _unknown(name: str) -> str:
    return f"unknown tool {name[:80]!r}"


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    """Models often spell an argument that they mean to leave out as null."""
    return {name: value for name, value in arguments.items() if value is not None}


def _parse(call: Call, tools: ToolSet) -> Tool:
    if call.malformed:
        raise ToolError(call.malformed)
    if call.tool not in tools:
        raise ToolError(_unknown(call.tool) + suggest(call.tool[:80], tools))
    tool, given = tools[call.tool], _given(call.args)
    try:
        json.dumps(given, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise ToolError("the arguments are too large, or are not valid Unicode.") from None
    try:
        return tool.model_validate(given)
    except ValidationError as error:
        raise ToolError(f"{explain(tool, error)[:300]}\nUsage: {_usage(tool)}") from None


def _usage(tool: type[Tool]) -> str:
    fields = tool.model_fields.items()
    names = ((field.alias or name) + "?" * (not field.is_required()) for name, field in fields)
    return f"{tool.name}({', '.join(names)})"
