"""Searches for paths and lines, under a deadline: a pattern can take for ever."""

import errno
import glob
import os
import re
import signal
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from envfarm.guest.files import open_to_read
from envfarm.guest.protocol import Reply

_SECONDS = 20
_BLOCK_BYTES = 1 << 20
_MAX_LINE_CHARS = 400
_SKIPPED = (".git", "__pycache__")


class _TooSlow(Exception):
    pass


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
        for match in _matches_in(file, expression)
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


def _matches_in(path: str, expression: re.Pattern[str]) -> Iterator[str]:
    with suppress(OSError), open_to_read(path) as file:
        first_line = 1
        while block := (file.read(_BLOCK_BYTES) or b"") + file.readline(_BLOCK_BYTES):
            if b"\0" in block:
                return
            text = block.decode(errors="replace").replace("\r\n", "\n")
            # Most files have no match, and one search of the block shows that.
            if expression.search(text):
                for number, line in enumerate(text.removesuffix("\n").split("\n"), first_line):
                    if expression.search(line):
                        yield f"{number}:{line[:_MAX_LINE_CHARS]}"
            first_line += text.count("\n")


def _collect(lines: Iterator[str], limit: int) -> Reply:
    signal.signal(signal.SIGALRM, _interrupt)
    signal.alarm(_SECONDS)
    try:
        found = list(islice(lines, limit + 1))
    except _TooSlow:
        raise OSError(errno.ETIME, f"The search took over {_SECONDS} s; narrow it") from None
    finally:
        signal.alarm(0)
    return {"lines": found[:limit], "more": len(found) > limit}, b""


def _interrupt(*_: object) -> None:
    raise _TooSlow
