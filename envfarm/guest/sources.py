"""Finds the files that a linter could check, and which linters there are."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from envfarm.guest.deadline import deadline
from envfarm.guest.files import open_to_read
from envfarm.guest.processes import DEFAULT_PATH
from envfarm.guest.protocol import Reply

_SKIPPED = ("__pycache__", "node_modules", "site-packages", "dist-packages")
_SHEBANG = re.compile(rb"#![ \t]*\S*/(?:env +(?:-\S+ +)*)?([a-z]+)")
_SHEBANG_BYTES = 128


def find_sources(
    path: str, kinds: dict[str, str], programs: list[str], search_path: str | None, limit: int
) -> Reply:
    """`kinds` gives the language for a suffix, and for the interpreter of a script with none."""
    os.stat(path)
    found = ((file, kinds.get(_kind(file))) for file in _files_under(path))
    with deadline("name a smaller folder"):
        files = list(islice((pair for pair in found if pair[1]), limit + 1))
    # A relative folder would lead into the workspace.
    folders = [folder for folder in (search_path or DEFAULT_PATH).split(":") if folder[:1] == "/"]
    paths = ((name, f"{folder}/{name}") for folder in reversed(folders) for name in programs)
    present = {name: file for name, file in paths if os.access(file, os.X_OK)}
    return {"files": files[:limit], "more": len(files) > limit, "programs": present}, b""


def _files_under(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        yield from filter(os.path.isfile, [path])
    for folder, subfolders, names in os.walk(path):
        if not folder.strip("/."):
            subfolders[:] = set(subfolders) - {"proc", "sys"}
        if "pyvenv.cfg" in names:
            subfolders[:] = []
        subfolders[:] = sorted(n for n in subfolders if n[0] != "." and n not in _SKIPPED)
        # No report could name the others on one line.
        files = (os.path.join(folder, name) for name in sorted(names))
        yield from (file for file in files if file.isprintable() and os.path.isfile(file))


def _kind(path: str) -> str:
    if suffix := os.path.splitext(path)[1]:
        return suffix.lower()
    with suppress(OSError), open_to_read(path) as file:
        if match := _SHEBANG.match(file.read(_SHEBANG_BYTES) or b""):
            return match[1].decode()
    return ""
