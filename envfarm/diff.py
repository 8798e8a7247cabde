"""Shows a submission as a unified diff, in git's style."""

import difflib
import io
import json
from collections.abc import Iterator

from envfarm.files import Changes, File, Tree

_MAX_TEXT_BYTES = 1 << 20


def unified_diff(original: Tree, changes: Changes) -> str:
    lines = (
        line
        for path, file in sorted(changes.items())
        if ".git" not in path.split("/")
        for line in _file_diff(path, _unless_directory(original.get(path)), _unless_directory(file))
    )
    return "".join(lines)


def _unless_directory(file: File | None) -> File | None:
    return None if file and file.kind == "directory" else file


def _file_diff(path: str, old: File | None, new: File | None) -> Iterator[str]:
    if old == new:
        return
    before, after = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    yield f"diff --git {before} {after}\n"
    yield _mode_lines(old, new)
    before, after = before if old else "/dev/null", after if new else "/dev/null"
    old_data, new_data = old.data if old else b"", new.data if new else b""
    if any(b"\0" in data or len(data) > _MAX_TEXT_BYTES for data in (old_data, new_data)):
        yield f"Binary files {before} and {after} differ\n" if old_data != new_data else ""
        return
    for line in difflib.unified_diff(_lines(old_data), _lines(new_data), before, after):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _mode_lines(old: File | None, new: File | None) -> str:
    if old is None or new is None:
        return f"{'new' if new else 'deleted'} file mode {_mode(new or old)}\n"
    return f"old mode {_mode(old)}\nnew mode {_mode(new)}\n" if _mode(old) != _mode(new) else ""


def _mode(file: File | None) -> str:
    assert file
    return "120000" if file.kind == "symlink" else "100755" if file.mode & 0o100 else "100644"


def _lines(data: bytes) -> list[str]:
    return list(io.StringIO(data.decode(errors="replace"), newline="\n"))


def _quoted(path: str) -> str:
    """A name with a line break in it must not be able to forge lines of the diff."""
    return path if path.isprintable() else json.dumps(path)
