"""Searches for paths and lines, under a deadline: a pattern can take for ever."""

import errno
import glob
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from envfarm.guest.deadline import deadline
from envfarm.guest.files import open_to_read
from envfarm.guest.protocol import Reply
from envfarm.guest.text import BLOCK_BYTES, Text, with_lf

_MAX_LINE_CHARS = 400
_SKIPPED = (".git", "__pycache__")


def find_paths(root: str, pattern: str, limit: int) -> Reply:
    paths = glob.iglob(pattern, root_dir=root, recursive=True)
    return _collect(_sorted(path for path in paths if "__pycache__" not in path), limit)


def find_lines(root: str, path: str, pattern: str, limit: int) -> Reply:
    try:
        expression = re.compile(pattern, re.MULTILINE)
    except re.error as error:
        raise ValueError(f"Not a valid regular expression: {error}") from None
    os.stat(path)
    if not os.access(path, os.R_OK, effective_ids=True):
        raise OSError(errno.EACCES, "Permission denied")
    matches = (
        f"{os.path.normpath(file).removeprefix(root + '/')}:{match}"
        for file in _files_under(path)
        for match in _matches_in(file, expression, is_named=file == path)
    )
    return _collect(matches, limit)


def _sorted(paths: Iterator[str]) -> Iterator[str]:
    """Sorts on first use, which is under the deadline."""
    yield from sorted(paths)


def _files_under(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield path
    for folder, subfolders, names in os.walk(path):
        if not folder.strip("/."):
            subfolders[:] = set(subfolders) - {"proc", "sys"}
        subfolders[:] = sorted(name for name in subfolders if name not in _SKIPPED)
        yield from (os.path.join(folder, name) for name in sorted(names))


def _matches_in(path: str, expression: re.Pattern[str], is_named: bool) -> Iterator[str]:
    """A binary file is searched only if it was asked for by name."""
    with suppress(OSError), open_to_read(path) as file:
        text = Text(file.fileno(), os.fstat(file.fileno()).st_size)
        if not text.is_binary:
            yield from _matching_lines(text, expression)
        elif is_named:
            verdict = "matches" if any(_matching_lines(text, expression)) else "does not match"
            yield f" a binary file of {text.size} bytes, which {verdict}"


def _matching_lines(text: Text, expression: re.Pattern[str]) -> Iterator[str]:
    first_line, shown = 1, 0
    for block in _whole_lines(text):
        # Most files have no match, and one search of the block shows that.
        if expression.search(block):
            for number, line in enumerate(block.removesuffix("\n").split("\n"), first_line):
                if number > shown and (match := expression.search(line)):
                    yield f"{(shown := number)}:{_around(line, match.start())}"
        first_line += block.count("\n")


def _whole_lines(text: Text) -> Iterator[str]:
    """A line that is longer than a block comes in parts, which overlap."""
    rest = ""
    for piece in text:
        lines, end, rest = (rest + with_lf(piece.shown)).rpartition("\n")
        if end:
            yield lines + end
        if len(rest) > BLOCK_BYTES:
            yield rest
            rest = rest[-_MAX_LINE_CHARS:]
    if rest:
        yield rest


def _around(line: str, index: int) -> str:
    start = max(min(index - _MAX_LINE_CHARS // 4, len(line) - _MAX_LINE_CHARS), 0)
    end = start + _MAX_LINE_CHARS
    return "[...]" * (start > 0) + line[start:end] + "[...]" * (end < len(line))


def _collect(lines: Iterator[str], limit: int) -> Reply:
    with deadline("narrow it"):
        found = list(islice(lines, limit + 1))
    return {"lines": found[:limit], "more": len(found) > limit}, b""
