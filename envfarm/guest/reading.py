"""Reads a window of lines from a file of any size, in one call and in bounded memory."""

import os
from collections.abc import Iterable

from envfarm.guest.files import open_sized
from envfarm.guest.protocol import Header, Reply
from envfarm.guest.text import Text, with_lf

MAX_LINE_CHARS = 2000
_COUNTED_CHARS = 32 << 20
_MAGIC_BYTES = 8192


def read_lines(path: str, first: int, limit: int, room: int) -> Reply:
    """Replies with the lines, or with the first bytes of a binary file."""
    descriptor, size = open_sized(path, os.O_RDONLY)
    try:
        text = Text(descriptor, size)
        if text.is_binary:
            return {"size": text.size, "is_binary": True}, text.head[:_MAGIC_BYTES]
        with text.in_time():
            header, lines = window((piece.shown for piece in text), first, limit, room)
    finally:
        os.close(descriptor)
    header.update(size=text.size, is_utf_16=text.is_utf_16, has_strays=text.has_strays)
    return header, lines


def window(pieces: Iterable[str], first: int, limit: int, room: int) -> Reply:
    """Lines from `first` on, to a little over `room` characters. Each ends in a LF.

    `total` is None if the rest of the file is too long to count.
    """
    lines: list[str] = []
    ended = seen = 0
    # The line that the last piece left open, and how much of it was not kept.
    rest, cut = "", 0
    header: Header = {"total": None}
    for piece in pieces:
        count = piece.count("\n")
        if room > 0 and len(lines) < limit and ended + count + 1 >= first:
            skipped = max(first - ended - 1, 0)
            parts = with_lf(piece).split("\n", skipped)[-1].split("\n", min(limit, room))
            parts[0] = rest + parts[0]
            rest = parts.pop()
            for line in parts[: limit - len(lines)]:
                if cut or len(line) > MAX_LINE_CHARS:
                    line, cut = _shortened(line, cut), 0
                lines.append(line)
                if (room := room - len(line) - 1) <= 0:
                    break
            rest, cut = rest[:MAX_LINE_CHARS], cut + max(len(rest) - MAX_LINE_CHARS, 0)
        elif seen > _COUNTED_CHARS and lines:
            break
        ended, seen = ended + count, seen + len(piece)
        if piece:
            is_open = piece[-1] != "\n"
    else:
        header["total"] = ended + (seen > 0 and is_open)
        if rest and room > 0 and len(lines) < limit:
            lines.append(_shortened(rest, cut) if cut else rest)
    return header, "\n".join([*lines, ""]).encode(errors="replace")


def _shortened(line: str, cut: int) -> str:
    return f"{line[:MAX_LINE_CHARS]}[... {cut + len(line) - MAX_LINE_CHARS} characters cut]"
