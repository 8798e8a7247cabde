"""Real edits: each file that a commit modified, with git's own account of what changed in it."""

import re
import subprocess
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from envfarm.harness.file_tools import MAX_FILE_BYTES

_HUNK = re.compile(rb"^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@", re.MULTILINE)


@dataclass(frozen=True)
class Edit:
    commit: str
    path: str
    before: bytes
    after: bytes
    hunks: list[tuple[range, range]]
    """Lines of `before`, each with the lines of `after` that they become."""


def read_edits(repository: Path, revision: str, commits: int) -> tuple[list[Edit], Counter[str]]:
    """Those of the newest `commits` commits that have any, and a count of what was left out."""
    edits: list[Edit] = []
    left_out: Counter[str] = Counter()
    for commit in _git(repository, "rev-list", "--no-merges", revision, "--").decode().split():
        found = list(_edits_of(repository, commit, left_out))
        edits += found
        left_out["commits with no such file"] += not found
        if not (commits := commits - bool(found)):
            break
    return edits, +left_out


def _edits_of(repository: Path, commit: str, left_out: Counter[str]) -> Iterator[Edit]:
    fields = _git(repository, "diff-tree", "-r", "-z", "--no-commit-id", commit).split(b"\0")
    for about, path in zip(fields[::2], fields[1::2], strict=False):
        _, mode, old, new, status = about.decode().split()
        if status != "M" or not mode.startswith("100") or old == new:
            left_out["files added, deleted or moved, links and modes"] += 1
            continue
        before, after = (_git(repository, "cat-file", "blob", blob) for blob in (old, new))
        if b"\0" in before + after or max(len(before), len(after)) > MAX_FILE_BYTES:
            left_out["binary or huge files"] += 1
            continue
        options = ["-U0", "--inter-hunk-context=0", "--diff-algorithm=myers", "--indent-heuristic"]
        patch = _git(repository, "diff", *options, "--no-color", "--no-ext-diff", old, new)
        hunks = [(_range(a, b), _range(c, d)) for a, b, c, d in _HUNK.findall(patch)]
        yield Edit(commit, path.decode(errors="replace"), before, after, hunks)


def _range(first: bytes, count: bytes) -> range:
    size = int(count or 1)
    start = int(first) - bool(size)
    return range(start, start + size)


def _git(repository: Path, *arguments: str) -> bytes:
    argv = ["git", "-C", str(repository), *arguments]
    return subprocess.run(argv, capture_output=True, check=True).stdout
