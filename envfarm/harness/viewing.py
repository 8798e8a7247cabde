"""Shows a window of a file's lines. The guest cuts it out, so the file may be of any size."""

from contextlib import suppress
from dataclasses import dataclass

import filetype  # type: ignore[import-untyped]
from pydantic import BaseModel

from envfarm.farm.line import parse
from envfarm.farm.vm import VM
from envfarm.guest.reading import MAX_LINE_CHARS, window
from envfarm.harness.tool import MAX_OUTPUT_CHARS, ToolError


class _Facts(BaseModel):
    size: int = 0
    total: int | None = None
    is_binary: bool = False
    is_utf_16: bool = False
    has_strays: bool = False


@dataclass(frozen=True)
class View:
    facts: _Facts
    first: int
    lines: list[str]

    @property
    def is_whole(self) -> bool:
        return self.facts.total == len(self.lines) and not _any_is_cut(self.lines)

    def numbered(self) -> str:
        total = self.facts.total
        if total == 0:
            return "The file is empty."
        if not self.lines:
            raise ToolError(f"The file has only {total} lines.")
        shown, room = [], MAX_OUTPUT_CHARS
        for number, line in enumerate(self.lines, self.first):
            if (room := room - len(numbered := f"{number}\t{line}") - 1) < 0:
                break
            shown.append(numbered)
        return "\n".join([*shown, *self._notes(len(shown))])

    def _notes(self, shown: int) -> list[str]:
        facts, following, notes = self.facts, self.first + shown, []
        if facts.is_utf_16:
            notes.append("[The file is UTF-16. edit_file keeps it so.]")
        if facts.has_strays:
            notes.append("[Bytes that are not UTF-8 are shown as Latin-1. edit_file keeps them.]")
        if _any_is_cut(self.lines[:shown]):
            notes.append("[Long lines are cut. grep shows the text around a match in one.]")
        if facts.total is None or following <= facts.total:
            length = f"{facts.size} bytes" if facts.total is None else f"{facts.total} lines"
            notes.append(f"[The file has {length}. Go on with offset={following}.]")
        return notes


async def view(vm: VM, path: str, first: int, limit: int, room: int = MAX_OUTPUT_CHARS) -> View:
    """Raises `ToolError` for a binary file."""
    header, data = await vm.link.call_as_user(
        "read_lines", path=vm.absolute(path), first=first, limit=limit, room=room
    )
    if (facts := parse(_Facts, header)).is_binary:
        raise ToolError(f"{path} is a binary file of {facts.size} bytes{_media_type(data)}.")
    return View(facts, first, _lines(data, min(limit, room)))


def numbered_lines(data: bytes, first: int, limit: int) -> str:
    """What `read_file` shows of a UTF-8 file with this content."""
    header, lines = window([data.decode("utf-8-sig", "replace")], first, limit, MAX_OUTPUT_CHARS)
    return View(_Facts(**header), first, _lines(lines, limit)).numbered()


def _any_is_cut(lines: list[str]) -> bool:
    return max(map(len, lines), default=0) > MAX_LINE_CHARS


def _media_type(head: bytes) -> str:
    # A crafted file can crash the guess.
    with suppress(Exception):
        if mime := filetype.guess_mime(head):
            return f" ({mime})"
    return ""


def _lines(data: bytes, most: int) -> list[str]:
    return data.decode(errors="replace").split("\n", most)[:-1]
