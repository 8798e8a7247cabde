"""Tools that read and change one file. The agent serves them without starting a process."""

import errno
from typing import Annotated

from pydantic import Field

from envfarm.farm.vm import VM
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
        data = await _read(context.vm, self.path)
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
        data = await _read(context.vm, self.path)
        await context.vm.write(self.path, replace_once(data, self.old, self.new))
        return f"Edited {self.path}."


async def _read(vm: VM, path: str) -> bytes:
    try:
        return await vm.read(path, max_bytes=MAX_FILE_BYTES)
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


def replace_once(data: bytes, old: str, new: str) -> bytes:
    """Works on bytes, so that everything outside the match stays as it was."""
    if old == new:
        raise ToolError("`old` and `new` are the same.")
    # The model sees LF line ends, whatever the file has.
    text, wanted = _with_lf(data), _with_lf(old.encode())
    start = text.find(wanted)
    if start < 0:
        raise ToolError("`old` is not in the file. Read the file, and copy the text exactly.")
    if text.find(wanted, start + 1) >= 0:
        raise ToolError("`old` occurs more than once. Include more of the lines around it.")
    start, end = _offset_in(data, text, start), _offset_in(data, text, start + len(wanted))
    replacement = new.encode()
    if 2 * data.count(b"\r\n") > data.count(b"\n"):
        replacement = _with_lf(replacement).replace(b"\n", b"\r\n")
    return data[:start] + replacement + data[end:]


def _with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n")


def _offset_in(data: bytes, text: bytes, offset: int) -> int:
    """Maps an offset in `text`, which is `data` with LF line ends, back to `data`."""
    rest_of_data = data.split(b"\n", text.count(b"\n", 0, offset))[-1]
    column = offset - (text.rfind(b"\n", 0, offset) + 1)
    return len(data) - len(rest_of_data) + column
