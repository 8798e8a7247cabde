"""Tools that find files and lines."""

from typing import Any

from pydantic import BaseModel, Field

from envfarm.farm.line import parse
from envfarm.farm.vm import VM
from envfarm.harness.file_tools import FilePath
from envfarm.harness.tool import MAX_OUTPUT_CHARS, Tool, ToolContext
from envfarm.inputs import encodable

_MAX_RESULTS = 300


class _Found(BaseModel):
    lines: list[object]
    more: bool


class ListDir(Tool):
    """List a folder. The names of folders end in a slash."""

    name = "list_dir"
    path: FilePath

    async def run(self, context: ToolContext) -> str:
        vm = context.vm
        return await _find(vm, "list", path=vm.absolute(self.path)) or "The folder is empty."


class Glob(Tool):
    """Find files by name."""

    name = "glob"
    pattern: str = Field(min_length=1, max_length=4096, description="Such as src/**/*.py.")

    async def run(self, context: ToolContext) -> str:
        vm = context.vm
        return await _find(vm, "glob", root=vm.workspace, pattern=self.pattern) or "No matches."


class Grep(Tool):
    """Find lines in a file, or in the text files under a folder. Shows path:line:text."""

    name = "grep"
    pattern: str = Field(min_length=1, max_length=4096, description="A Python regular expression.")
    path: FilePath = "."

    async def run(self, context: ToolContext) -> str:
        vm, path = context.vm, context.vm.absolute(self.path)
        found = await _find(vm, "grep", root=vm.workspace, path=path, pattern=self.pattern)
        return found or "No matches."


async def _find(vm: VM, operation: str, **arguments: Any) -> str:
    header, _ = await vm.link.call_as_user(operation, b"", limit=_MAX_RESULTS, **arguments)
    found = parse(_Found, header)
    # File names need not be UTF-8.
    text = encodable("\n".join(map(str, found.lines)))
    if found.more or len(text) > MAX_OUTPUT_CHARS:
        return f"{text[:MAX_OUTPUT_CHARS]}\n[There are more results than can be shown.]"
    return text
