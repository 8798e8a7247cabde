"""Shows a submission as a unified diff, in git's style. A policy cannot make that take long."""

import difflib
import io
import json
from collections import Counter
from collections.abc import Iterator, Mapping

from rapidfuzz.distance import Indel

from envfarm.diff.git_files import is_gits_own
from envfarm.files import File, Submission, Tree, is_unread

MAX_FILE_LINES = 20_000
MAX_TOTAL_LINES = 200_000
MAX_TOTAL_BYTES = 8 << 20


def unified_diff(workspace: Tree, changes: Mapping[str, File | None]) -> str:
    """A file that is binary, or past the limits, is only named."""
    parts: list[str] = []
    lines_left, bytes_left = MAX_TOTAL_LINES, MAX_TOTAL_BYTES
    for path, old, new in changed_files(workspace, changes):
        if is_gits_own(path, new):
            continue
        sides = [side.data for side in (old, new) if side]
        lines, size = [data.count(b"\n") for data in sides], sum(map(len, sides))
        fits = max(lines) <= MAX_FILE_LINES and sum(lines) <= lines_left and size <= bytes_left
        if as_text := fits and not any(b"\0" in data for data in sides):
            lines_left, bytes_left = lines_left - sum(lines), bytes_left - size
        parts += _file_diff(path, old, new, as_text)
    return "".join(parts)


def changed_files(
    workspace: Tree, changes: Mapping[str, File | None]
) -> Iterator[tuple[str, File | None, File | None]]:
    """Each file or link that differs, with what it was and what it is."""
    originals = Submission.of(changes).originals
    for path, file in sorted(changes.items()):
        old = _unless_directory(originals.get(path, workspace.get(path)))
        new = _unless_directory(file)
        if old != new or is_unread(old):
            yield path, old, new


def changed_lines(old: File | None, new: File | None) -> int:
    """Lines added plus lines removed, in binary files too. In a long file, a moved line is free."""
    before, after = old.data if old else b"", new.data if new else b""
    if max(before.count(b"\n"), after.count(b"\n")) <= MAX_FILE_LINES:
        return Indel.distance(list(io.BytesIO(before)), list(io.BytesIO(after)))
    counts = Counter(io.BytesIO(after))
    counts.subtract(Counter(io.BytesIO(before)))
    return sum(map(abs, counts.values()))


def _unless_directory(file: File | None) -> File | None:
    return None if file and file.kind == "directory" else file


def _file_diff(path: str, old: File | None, new: File | None, as_text: bool) -> Iterator[str]:
    before, after = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    yield f"diff --git {before} {after}\n{_mode_lines(old, new)}"
    before, after = before if old else "/dev/null", after if new else "/dev/null"
    old_data, new_data = old.data if old else b"", new.data if new else b""
    if old_data == new_data and not is_unread(old):
        return
    if not as_text:
        yield f"Binary files {before} and {after} differ\n"
        return
    yield f"--- {before}\n+++ {after}\n"
    for line in _hunks(_lines(old_data), _lines(new_data)):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


class _Matcher(difflib.SequenceMatcher[str]):
    """difflib's grouping into hunks, without its search, which can take minutes."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__()
        blocks = Indel.opcodes(old, new).as_matching_blocks()
        self._blocks = [difflib.Match(block.a, block.b, block.size) for block in blocks]

    def get_matching_blocks(self) -> list[difflib.Match]:
        return self._blocks


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for hunk in _Matcher(old, new).get_grouped_opcodes():
        yield f"@@ -{_span(hunk[0][1], hunk[-1][2])} +{_span(hunk[0][3], hunk[-1][4])} @@\n"
        for tag, old_start, old_end, new_start, new_end in hunk:
            if tag == "equal":
                yield from (f" {line}" for line in old[old_start:old_end])
            else:
                yield from (f"-{line}" for line in old[old_start:old_end])
                yield from (f"+{line}" for line in new[new_start:new_end])


def _span(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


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
