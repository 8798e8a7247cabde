"""Finds the paths that a unified diff touches."""

import codecs
import re
from collections.abc import Iterator

_HUNK = re.compile(r"@@ -\d+(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@")
_MOVED = ("rename from ", "rename to ", "copy to ")


def touched(patch: str) -> dict[str, bool]:
    """Each path, and whether it exists afterwards."""
    paths: dict[str, bool] = {}
    current = ""
    for line in _headers(patch):
        if line.startswith("diff --git "):
            # The two names are the same, unless a later line tells of a move.
            names = line.removeprefix("diff --git ")
            old, new = _path(names[: len(names) // 2]), _path(names[len(names) // 2 + 1 :])
            if current := (new if old == new else ""):
                paths[current] = True
        elif line.startswith(_MOVED):
            paths[_unquoted(line.split(" ", 2)[2])] = not line.startswith("rename from ")
        elif line.startswith("--- "):
            current = _path(line[4:])
        elif line.startswith(("deleted file mode", "+++ /dev/null")):
            paths[current] = False
        elif line.startswith("+++ "):
            paths[_path(line[4:])] = True
    paths.pop("", None)
    return paths


def _headers(patch: str) -> Iterator[str]:
    """The lines outside hunks, since one inside may look like anything."""
    lines = iter(patch.split("\n"))
    for line in lines:
        if not (hunk := _HUNK.match(line)):
            yield line.removesuffix("\r")
            continue
        old, new = int(hunk[1] or 1), int(hunk[2] or 1)
        while (old > 0 or new > 0) and (body := next(lines, None)) is not None:
            old -= body[:1] not in ("+", "\\")
            new -= body[:1] not in ("-", "\\")


def _path(name: str) -> str:
    return _unquoted(name.partition("\t")[0]).partition("/")[2]


def _unquoted(name: str) -> str:
    """Git writes unusual bytes as C does."""
    if not name.startswith('"'):
        return name
    escaped = codecs.decode(name[1:-1].encode(), "unicode_escape", "replace")
    return escaped.encode("latin-1", "replace").decode(errors="replace")
