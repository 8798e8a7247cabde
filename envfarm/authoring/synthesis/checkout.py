"""Reads a repository's files, without those that may hold a second copy of its code."""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from envfarm.authoring.synthesis import git
from envfarm.errors import InputError
from envfarm.files import File, Tree
from envfarm.inputs import unreadable

MAX_BYTES = 256 << 20
MAX_FILES = 50_000

_NEVER = re.compile(
    r"\.(git|hg|svn|tox|nox|venv|eggs|hypothesis|DS_Store|\w+_cache)|__pycache__|node_modules"
    r"|.*(\.(egg-info|py[co]|orig|rej|bak|sw[op])|~)"
)
_NOT_AT_THE_TOP = re.compile(
    r"build|dist|htmlcov|\.env.*|\.coverage|.*\.(whl|zip|tar\.gz|patch|diff)", re.IGNORECASE
)
# It tells of the fixes that are reverted. In a package, such a name may be data that tests need.
_CHANGE_LOG = re.compile(
    r"((docs?|documentation|debian|\.github)/(.*/)?)?"
    r"(change(s|[-_]?logs?)|news(fragments)?|history|release(s|[-_ ]?notes)|whats[-_]?new)"
    r"([-_.]v?\d[\w.]*)?(\.(md|markdown|rst|txt|adoc|html|ya?ml|d))?",
    re.IGNORECASE,
)
# These mark a virtual environment, earlier tasks and a run directory.
_FOREIGN = ("pyvenv.cfg", "synthesis.jsonl", "episodes.jsonl")
_GENERATED_VERSION = re.compile(r"_*version_*\.py")


def read_repository(root: Path) -> Tree:
    """Of a checkout, only what git tracks and a generated version file: the rest may be private."""
    if not root.is_dir():
        cause = "is not a folder; unpack it first" if root.exists() else "no such folder"
        raise InputError(f"{root}: {cause}")
    tracked = git.tracked_files(root) if git.is_checkout(root) else None
    try:
        paths, size = [], 0
        for path in _walk(root):
            name = path.relative_to(root).as_posix()
            if tracked is None or name in tracked or _GENERATED_VERSION.fullmatch(path.name):
                paths.append(name)
                size += path.lstat().st_size
            if size > MAX_BYTES or len(paths) > MAX_FILES:
                limits = f"{MAX_BYTES >> 20} MiB and {MAX_FILES} files"
                raise InputError(f"{root}: over the limits of {limits}")
        return {name: file for name in sorted(paths) if (file := _read(root / name, root))}
    except OSError as error:
        raise unreadable(Path(error.filename or root), error) from None


def _walk(root: Path) -> Iterator[Path]:
    folders = [root]
    while folders:
        folder = folders.pop()
        for path in folder.iterdir():
            if _is_left_out(path, path.relative_to(root).as_posix()):
                continue
            if path.is_symlink() or not path.is_dir():
                yield path
            elif not any(os.path.lexists(path / mark) for mark in _FOREIGN):
                folders.append(path)


def _is_left_out(path: Path, name: str) -> bool:
    if _NEVER.fullmatch(path.name) or not path.name.isprintable():
        return True
    is_named = ("/" not in name and _NOT_AT_THE_TOP.fullmatch(name)) or _CHANGE_LOG.fullmatch(name)
    return bool(is_named) and not os.path.lexists(path / "__init__.py")


def _read(path: Path, root: Path) -> File | None:
    mode = path.lstat().st_mode
    if stat.S_ISLNK(mode):
        target = os.readlink(path)
        is_inside = Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root))
        is_kept = is_inside and not os.path.isabs(target)
        return File(data=os.fsencode(target), kind="symlink", mode=0o777) if is_kept else None
    if not stat.S_ISREG(mode):
        return None
    return File(data=path.read_bytes(), mode=0o755 if mode & 0o100 else 0o644)
