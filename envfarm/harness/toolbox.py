"""The tool set, and what a model is told when its call is wrong."""

from pydantic import Field, ValidationError

from envfarm.episode import ToolCall
from envfarm.farm.vm import VM
from envfarm.harness.file_tools import EditFile, ReadFile, WriteFile
from envfarm.harness.search_tools import Glob, Grep, ListDir
from envfarm.harness.shell_tool import Shell
from envfarm.harness.tool import Tool, ToolContext, ToolError
from envfarm.inputs import explain, suggest
from envfarm.policy.models import Models
from envfarm.policy.protocol import Call


class Submit(Tool):
    """End the task. The files in the workspace are then graded."""

    name = "submit"
    message: str = Field(default="", description="A short account of what was done.")

    async def run(self, context: ToolContext) -> str:
        return "Submitted."


_ALL: list[type[Tool]] = [ReadFile, WriteFile, EditFile, ListDir, Glob, Grep, Shell, Submit]
TOOLS = {tool.name: tool for tool in _ALL}
SCHEMAS = [tool.function_schema() for tool in _ALL]


class Toolbox:
    """One episode's tools."""

    def __init__(self, models: Models | None = None) -> None:
        self.schemas = SCHEMAS
        self._models = models

    async def execute(self, call: Call, vm: VM, seconds_left: float) -> ToolCall:
        return await execute(call, ToolContext(vm, seconds_left, self._models))


async def execute(call: Call, context: ToolContext) -> ToolCall:
    try:
        output = await _parse(call).run(context)
    except (ToolError, ValueError) as error:
        return refused(call, str(error))
    except OSError as error:
        subject = f"{call.args['path']}: " if "path" in call.args else ""
        return refused(call, f"{subject}{error.strerror}.")
    return ToolCall(tool=call.tool, args=call.args, output=output)


def refused(call: Call, reason: str) -> ToolCall:
    return ToolCall(tool=call.tool, args=call.args, output=f"Error: {reason}", failed=True)


def _parse(call: Call) -> Tool:
    if call.malformed:
        raise ToolError(call.malformed)
    if call.tool not in TOOLS:
        raise ToolError(f"unknown tool {call.tool[:80]!r}{suggest(call.tool[:80], TOOLS)}")
    tool = TOOLS[call.tool]
    # Models often spell an argument that they mean to leave out as null.
    given = {name: value for name, value in call.args.items() if value is not None}
    try:
        return tool.model_validate(given)
    except ValidationError as error:
        raise ToolError(f"{explain(tool, error)[:300]}\nUsage: {_usage(tool)}") from None


def _usage(tool: type[Tool]) -> str:
    names = (name + "?" * (not field.is_required()) for name, field in tool.model_fields.items())
    return f"{tool.name}({', '.join(names)})"
