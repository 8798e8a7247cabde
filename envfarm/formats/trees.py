"""Reads a task's folders of files into trees, and writes them back."""

import os
import re
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

from envfarm.errors import InputError
from envfarm.files import DIRECTORY, File, Tree
from envfarm.inputs import unreadable
from envfarm.shebangs import runnable

MAX_TREE_BYTES = 256 << 20
MAX_TREE_FILES = 100_000

_STRAY = re.compile(
    r"__pycache__|\.(pytest|mypy|ruff)_cache|\.DS_Store|\._.+|Thumbs\.db|desktop\.ini"
)


def read_tree(root: Path, within: Path, verbatim: bool = False, skip: Collection[str] = ()) -> Tree:
    """No link may lead out of `within`. `skip` has names at the top to leave out."""
    refuse_a_link_out(root, within)
    if not os.path.lexists(root):
        return {}
    try:
        # Sizes first, so that an oversized tree is refused before it is read.
        entries, size = [], 0
        for name, entry in _walk(root, skip):
            if entry.is_symlink():
                refuse_a_link_out(Path(entry), within)
            entries.append((name, entry))
            size += entry.stat(follow_symlinks=False).st_size
            if size > MAX_TREE_BYTES or len(entries) > MAX_TREE_FILES:
                limits = f"{MAX_TREE_BYTES >> 20} MiB and {MAX_TREE_FILES} files"
                raise InputError(f"{root}: over the limits of {limits}")
        tree = {name: _read(entry) for name, entry in entries}
    except OSError as error:
        raise unreadable(Path(error.filename or root), error) from None
    return tree if verbatim else with_runnable_scripts(tree)


def write_tree(root: Path, tree: Tree) -> None:
    for name, file in tree.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if file.kind == "directory":
            path.mkdir(exist_ok=True)
        elif file.kind == "symlink":
            path.symlink_to(os.fsdecode(file.data))
        else:
            path.write_bytes(file.data)
            path.chmod(_plain_mode(file.mode))


def with_runnable_scripts(tree: Tree) -> Tree:
    return {name: runnable(name, file) for name, file in tree.items()}


def leaves(path: Path, folder: Path) -> bool:
    return not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def refuse_a_link_out(path: Path, folder: Path) -> None:
    """A task from elsewhere must not bring the host's files into a VM, or depend on them."""
    if path.is_symlink() and leaves(path, folder):
        advice = "copy the file in, or make the link in `setup`"
        raise InputError(f"{path}: is a link that leads out of the task's folder; {advice}")


def _walk(root: Path, skip: Collection[str]) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Files, links and empty folders. Links are kept as links, and never followed."""
    pending = [(entry.name, entry) for entry in _children(root) if entry.name not in skip]
    while pending:
        name, entry = pending.pop()
        if _STRAY.fullmatch(entry.name):
            continue
        if entry.is_dir(follow_symlinks=False) and (children := _children(entry)):
            pending += [(f"{name}/{child.name}", child) for child in children]
        else:
            yield name, entry


def _children(folder: os.PathLike[str]) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return sorted(entries, key=lambda entry: entry.name, reverse=True)


def _read(entry: os.DirEntry[str]) -> File:
    mode = entry.stat(follow_symlinks=False).st_mode
    if stat.S_ISDIR(mode):
        return DIRECTORY
    if stat.S_ISLNK(mode):
        return File(data=os.readlink(os.fsencode(entry)), kind="symlink", mode=0o777)
    if not stat.S_ISREG(mode):
        raise InputError(f"{entry.path}: not a regular file, a folder or a link")
    with open(entry, "rb") as file:
        return File(data=file.read(), mode=_plain_mode(mode))


def _plain_mode(mode: int) -> int:
    """Git keeps only the run bit, and the rest depends on who cloned the folder."""
    return 0o755 if mode & 0o100 else 0o644
