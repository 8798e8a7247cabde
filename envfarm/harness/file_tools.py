"""Tools that read and change one file. The agent serves them without starting a process."""

from typing import Annotated

from pydantic import BaseModel, Field

from envfarm.farm.line import ANSWER_SECONDS, parse
from envfarm.harness.misses import explain_miss
from envfarm.harness.tool import Tool, ToolContext, ToolError
from envfarm.harness.viewing import numbered_lines as numbered_lines
from envfarm.harness.viewing import view

MAX_FILE_BYTES = 4 << 20
"""The most that a tool brings to the host whole."""
_MAX_EDITED_BYTES = 256 << 20

FilePath = Annotated[
    str, Field(min_length=1, max_length=4096, description="Relative to the workspace, or absolute.")
]


class _Matches(BaseModel):
    lines: list[int] = Field(max_length=100)
    more: bool


class ReadFile(Tool):
    """Read a text file. Each line comes after its number and a tab."""

    name = "read_file"
    path: FilePath
    offset: int = Field(default=1, ge=0, description="The first line to show, counting from 1.")
    limit: int = Field(default=2000, ge=1, description="The most lines to show.")

    async def run(self, context: ToolContext) -> str:
        return (await view(context.vm, self.path, max(self.offset, 1), self.limit)).numbered()


class WriteFile(Tool):
    """Create a file, and its folders, or replace all of its content."""

    name = "write_file"
    path: FilePath
    content: str

    async def run(self, context: ToolContext) -> str:
        await context.vm.write(self.path, self.content.encode())
        return f"Wrote {self.path}."


class EditFile(Tool):
    """Replace one piece of text in a file."""

    name = "edit_file"
    path: FilePath
    old: str = Field(min_length=1, description="Exact text that occurs once in the file.")
    new: str = Field(description="The text to put in its place.")

    async def run(self, context: ToolContext) -> str:
        if self.old == self.new:
            raise ToolError("`old` and `new` are the same.")
        old, new, vm = self.old.encode(), self.new.encode(), context.vm
        if len(old) + len(new) > MAX_FILE_BYTES:
            raise ToolError(f"`old` and `new` are over {MAX_FILE_BYTES >> 20} MiB together.")
        header, _ = await vm.link.call_as_user(
            "edit",
            old + new,
            # Its size bounds the work, but a large file takes long under emulation.
            seconds=max(context.seconds_left, ANSWER_SECONDS),
            path=vm.absolute(self.path),
            split=len(old),
            max_bytes=_MAX_EDITED_BYTES,
        )
        matches = parse(_Matches, header)
        if len(matches.lines) == 1:
            return f"Edited {self.path}."
        if matches.lines:
            lines = ", ".join(map(str, matches.lines)) + " and more" * matches.more
            raise ToolError(
                f"{self.path}: `old` occurs more than once, at lines {lines}."
                " Include more of the lines around it."
            )
        try:
            hint = await explain_miss(vm, self.path, self.old)
        except ToolError as error:
            hint = str(error)
        raise ToolError(f"{self.path}: `old` is not in the file. {hint}")
