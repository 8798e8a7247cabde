"""The files beside a Dockerfile that its build is given. Links are copied, and never followed."""

import hashlib
import os
import posixpath
import re
import shutil
import stat
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pathspec import PathSpec

from envfarm import shebangs
from envfarm.errors import InputError
from envfarm.farm.images.image import file_digest
from envfarm.files import File
from envfarm.inputs import read_text, unreadable

MOST_FILES = 200_000
MOST_BYTES = 8 << 30

_COPIED_TYPES = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
_STRAYS = ("__pycache__", ".pytest_cache", ".DS_Store")
_HIDDEN_IN_A_TASK = ("task.toml", "instruction.md", "tests", "solution")
_WORD = re.compile(r"[\w.-]+")

_Pattern = list[str]


class Context:
    """Only what `sources` name, so that other files beside the Dockerfile cause no rebuild."""

    def __init__(self, dockerfile: Path, sources: Sequence[str]) -> None:
        self._dockerfile, self._root = dockerfile, dockerfile.parent
        self._patterns = [_as_pattern(source) for source in sources]

    def digest(self, copy_to: Path | None = None) -> str:
        """With `copy_to`, makes a copy there and hashes that."""
        hasher = hashlib.sha256()
        try:
            entries = self._entries()
            for name, mode in entries:
                path = _copy(self._root / name, copy_to / name) if copy_to else self._root / name
                hasher.update(ascii((name, _content(path, mode))).encode())
        except OSError as error:
            raise unreadable(Path(error.filename or self._root), error) from None
        for name, mode in entries:
            if copy_to and stat.S_ISDIR(mode):
                (copy_to / name).chmod(stat.S_IMODE(mode))
        return hasher.hexdigest()

    def script_faults(self, command: str) -> list[str]:
        """Why a copied script that `command` names may not run. A build mends none, like Docker."""
        words, found = set(_WORD.findall(command)), []
        for name, mode in self._entries():
            if stat.S_ISREG(mode) and posixpath.basename(name) in words:
                with (self._root / name).open("rb") as file:
                    start = File(data=file.read(1 << 16), mode=mode & 0o777)
                if faults := shebangs.faults(name, start):
                    found.append(f"{name} has {' and '.join(faults)}")
        return found

    def _entries(self) -> list[tuple[str, int]]:
        if not self._patterns:
            return []
        ignored = _ignore_rules(self._dockerfile)
        entries = self._within_limits(self._walk([], self._patterns, ignored))
        # A source that is a link stands for its target, which may be anywhere in the context.
        links = (name.split("/") for name, mode in entries if stat.S_ISLNK(mode))
        if any(_leads_to(link, pattern) for link in links for pattern in self._patterns):
            return self._within_limits(self._walk([], [[]], ignored))
        return entries

    def _within_limits(self, found: Iterator[tuple[str, os.stat_result]]) -> list[tuple[str, int]]:
        entries, size = [], 0
        for name, status in found:
            entries.append((name, status.st_mode))
            size += status.st_size
            if len(entries) > MOST_FILES or size > MOST_BYTES:
                raise InputError(
                    f"{self._dockerfile}: it copies more than {MOST_FILES:,} files or"
                    f" {MOST_BYTES >> 30} GiB; leave some out in .dockerignore"
                )
        return entries

    def _walk(
        self,
        folder: list[str],
        patterns: list[_Pattern],
        ignored: "PathSpec[Any]",
    ) -> Iterator[tuple[str, os.stat_result]]:
        names = sorted(os.listdir(self._root.joinpath(*folder)))
        left_out = _STRAYS + (_HIDDEN_IN_A_TASK if "task.toml" in names else ())
        has_exceptions = any(rule.include is False for rule in ignored.patterns)
        for parts in ([*folder, name] for name in names if name not in left_out):
            if not any(_overlaps(parts, pattern) for pattern in patterns):
                continue
            status = os.lstat(self._root / (path := "/".join(parts)))
            is_kept, is_folder = not ignored.match_file(path), stat.S_ISDIR(status.st_mode)
            if is_kept and stat.S_IFMT(status.st_mode) in _COPIED_TYPES:
                yield path, status
            if is_folder and (is_kept or has_exceptions):
                yield from self._walk(parts, patterns, ignored)


def check_sources(dockerfile: str, sources: Sequence[str]) -> None:
    """buildah would only say that the file is missing."""
    tops = (top for source in sources for top in _as_pattern(source)[:1])
    hidden = next((top for top in tops if top in _HIDDEN_IN_A_TASK), None)
    if hidden and Path(dockerfile).with_name("task.toml").exists():
        raise InputError(f"{dockerfile}: cannot copy {hidden}, which a task keeps out of its image")


def _as_pattern(source: str) -> _Pattern:
    """Only buildah knows the variables and escapes, so with those it is the whole context."""
    if "$" in source or "\\" in source or "**" in source:
        return []
    return [
        part for part in posixpath.normpath(f"/{source}").replace("[^", "[!").split("/") if part
    ]


def _overlaps(parts: list[str], pattern: _Pattern) -> bool:
    """Whether the path is a match, inside one, or a folder that may hold one."""
    return all(map(fnmatchcase, parts, pattern))


def _leads_to(parts: list[str], pattern: _Pattern) -> bool:
    return len(parts) <= len(pattern) and _overlaps(parts, pattern)


def _ignore_rules(dockerfile: Path) -> "PathSpec[Any]":
    """Docker's patterns are git's, but all start at the top and none is for folders only."""
    names = (f"{dockerfile.name}.dockerignore", ".dockerignore", ".containerignore")
    path = next(filter(Path.exists, map(dockerfile.with_name, names)), None)
    rules = []
    for line in map(str.strip, read_text(path).split("\n") if path else ()):
        pattern = posixpath.normpath("/" + line.removeprefix("!").strip().lstrip("/"))
        if pattern != "/" and not line.startswith("#"):
            rules.append("!" * line.startswith("!") + pattern)
    try:
        return PathSpec.from_lines("gitignore", rules)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _content(path: Path, mode: int) -> object:
    if stat.S_ISLNK(mode):
        return os.readlink(path)
    return mode, file_digest(path) if stat.S_ISREG(mode) else None


def _copy(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    if stat.S_ISDIR(source.lstat().st_mode):
        target.mkdir()
    else:
        shutil.copy2(source, target, follow_symlinks=False)
    return target
