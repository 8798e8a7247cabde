"""Tools that read and change one file. The agent serves them without starting a process."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from pydantic import Field

from envfarm.harness.tool import MAX_OUTPUT_CHARS, Tool, ToolContext, ToolError

MAX_FILE_BYTES = 4 << 20
_MAX_LINE_CHARS = 2000

FilePath = Annotated[
    str, Field(min_length=1, max_length=4096, description="Relative to the workspace, or absolute.")
]


class ReadFile(Tool):
    """Read a text file. Each line comes after its number and a tab."""

    name = "read_file"
    path: FilePath
    offset: int = Field(default=1, ge=0, description="The first line to show, counting from 1.")
    limit: int = Field(default=2000, ge=1, description="The most lines to show.")

    async def run(self, context: ToolContext) -> str:
        with _naming_the_limit(self.path):
            data = await context.vm.read(self.path, max_bytes=MAX_FILE_BYTES)
        if b"\0" in data:
            raise ToolError(f"{self.path} is a binary file of {len(data)} bytes.")
        return numbered_lines(data, max(self.offset, 1), self.limit)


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
        old, new, path = self.old.encode(), self.new.encode(), context.vm.absolute(self.path)
        with _naming_the_limit(self.path):
            await context.vm.link.call_as_user(
                "edit", old + new, path=path, split=len(old), max_bytes=MAX_FILE_BYTES
            )
        return f"Edited {self.path}."


@contextmanager
def _naming_the_limit(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EFBIG:
            raise ToolError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB. Use shell.") from None
        raise


def numbered_lines(data: bytes, first: int, limit: int) -> str:
    if not data:
        return "The file is empty."
    text = data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    lines = text.removesuffix("\n").split("\n")
    if first > len(lines):
        raise ToolError(f"The file has only {len(lines)} lines.")
    shown, room = [], MAX_OUTPUT_CHARS
    for number, line in enumerate(lines[first - 1 : first - 1 + limit], first):
        if len(line) > _MAX_LINE_CHARS:
            line = f"{line[:_MAX_LINE_CHARS]}[... {len(line) - _MAX_LINE_CHARS} characters cut]"
        numbered = f"{number}\t{line}"
        if (room := room - len(numbered) - 1) < 0:
            break
        shown.append(numbered)
    if (following := first + len(shown)) <= len(lines):
        shown.append(f"[The file has {len(lines)} lines. Go on with offset={following}.]")
    return "\n".join(shown)
