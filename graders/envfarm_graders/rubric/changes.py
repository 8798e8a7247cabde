"""A submission as one diff a file.

`Attempt.diff` only names a file that is long or has a NUL in it, and a policy can make any file so.
"""

import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, zip_longest

from envfarm.diff import MAX_FILE_LINES, MAX_TOTAL_BYTES, changed_files, unified_diff
from envfarm.diff.git_files import is_gits_own
from envfarm.files import File, Tree, is_unread

MAX_LINES = 400_000

_TEXT_RUN = re.compile(rb"[\t\n\r -~]{8,}")
_EXCERPT_BYTES = 1000


@dataclass(frozen=True)
class Change:
    path: str
    text: str
    existed: bool
    complete: bool


def changes_of(workspace: Tree, submission: Mapping[str, File | None]) -> list[Change]:
    """In order of path. The task's own files, then the smallest, use the limits first."""
    files = [f for f in changed_files(workspace, submission) if not is_gits_own(f[0], f[2])]
    files.sort(key=lambda file: (file[1] is None, len(_data(file[1]) + _data(file[2]))))
    changes, lines_left, bytes_left = [], MAX_LINES, MAX_TOTAL_BYTES
    for path, old, new in files:
        both = _data(old) + _data(new)
        fits = both.count(b"\n") <= lines_left and len(both) <= bytes_left
        if complete := fits and not is_unread(old):
            lines_left, bytes_left = lines_left - both.count(b"\n"), bytes_left - len(both)
        text = _diff(path, old, new) if complete else _excerpt(path, new)
        changes.append(Change(path, text, existed=old is not None, complete=complete))
    return sorted(changes, key=lambda change: change.path)


def _diff(path: str, old: File | None, new: File | None) -> str:
    # Block by block loses nothing: a line that moves over a border shows as removed and added.
    blocks = [*zip_longest(_blocks(old), _blocks(new))] or [(None, None)]
    parts = [
        _block_diff(path, number, before or _emptied(old), after or _emptied(new))
        for number, (before, after) in enumerate(blocks)
    ]
    if b"\0" in _data(old) or b"\0" in _data(new):
        parts.insert(
            0, f"{path!r} changed. It has NUL bytes, so only the text in it is compared.\n"
        )
    return "".join(parts)


def _block_diff(path: str, number: int, old: File | None, new: File | None) -> str:
    diff = unified_diff({path: old} if old else {}, {path: new})
    return f"Counting from line {number * MAX_FILE_LINES + 1}:\n{diff}" if number and diff else diff


def _blocks(file: File | None) -> Iterator[File]:
    lines = io.BytesIO(_readable(_data(file)))
    while file and (block := b"".join(islice(lines, MAX_FILE_LINES))):
        yield file.model_copy(update={"data": block})


def _emptied(file: File | None) -> File | None:
    return file and file.model_copy(update={"data": b""})


def _readable(data: bytes) -> bytes:
    if b"\0" not in data:
        return data
    data = data.replace(b"\0", b"")  # As a shell does when it runs the file.
    try:
        data.decode()
    except UnicodeDecodeError:
        return b"".join(run + b"\n" for run in _TEXT_RUN.findall(data))
    return data


def _excerpt(path: str, new: File | None) -> str:
    if new is None:
        return f"{path!r} was deleted."
    ends = (new.data[:_EXCERPT_BYTES], new.data[_EXCERPT_BYTES:][-_EXCERPT_BYTES:])
    start, end = (part.decode(errors="replace") for part in ends)
    return f"{path!r} is past the limits of comparing. It starts:\n{start}\nIt ends:\n{end}"


def _data(file: File | None) -> bytes:
    return file.data if file else b""
