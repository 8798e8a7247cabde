"""Reads the task folder format."""

import difflib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from envfarm.errors import InputError
from envfarm.files import DIRECTORY, File, Tree
from envfarm.inputs import read_text, read_toml, unreadable, validate
from envfarm.task import Task, TaskSettings, is_recipe_path

SETTINGS = "task.toml"
INSTRUCTION = "instruction.md"
MAX_TREE_BYTES = 256 << 20
MAX_TREE_FILES = 100_000

_TREES = ("workspace", "tests", "solution")
_STRAY = {"__pycache__", ".pytest_cache", ".DS_Store"}


def is_task_folder(folder: Path) -> bool:
    """Also true of a broken one, so that it is reported and not passed over."""
    return any(name.lower() in (SETTINGS, INSTRUCTION) for name in os.listdir(folder))


def load_task_folder(folder: Path) -> Task:
    _refuse_near_misses(folder)
    for part in (SETTINGS, INSTRUCTION, *_TREES):
        _refuse_a_link_out(folder / part, folder)
    settings = validate(TaskSettings, read_toml(folder / SETTINGS), folder / SETTINGS)
    if is_recipe_path(settings.image) and _leaves(folder / settings.image, folder):
        raise InputError(f"{folder / SETTINGS}: image: leads out of the task's folder; copy it in")
    instruction = read_text(folder / INSTRUCTION).strip()
    if not instruction:
        raise InputError(f"{folder / INSTRUCTION}: is empty")
    trees = {name: _read_tree(folder / name) for name in _TREES}
    name = Path(os.path.abspath(folder)).name
    fields = {**dict(settings), "name": name, "instruction": instruction}
    return validate(Task, fields | trees, folder)


def _refuse_near_misses(folder: Path) -> None:
    """A misnamed `workspace` would otherwise pass as a task that starts with no files."""
    present = set(os.listdir(folder))
    absent = {SETTINGS, INSTRUCTION, *_TREES} - present
    for name in sorted(present):
        if meant := difflib.get_close_matches(name.lower(), absent, n=1, cutoff=0.85):
            raise InputError(f"{folder / name}: should be named '{meant[0]}'")


def _leaves(path: Path, folder: Path) -> bool:
    return not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _refuse_a_link_out(path: Path, folder: Path) -> None:
    """A task from elsewhere must not bring the host's files into a VM, or depend on them."""
    if path.is_symlink() and _leaves(path, folder):
        advice = "copy the file in, or make the link in `setup`"
        raise InputError(f"{path}: is a link that leads out of the task's folder; {advice}")


def _read_tree(root: Path) -> Tree:
    if not os.path.lexists(root):
        return {}
    try:
        # Sizes first, so that an oversized tree is refused before it is read.
        entries, size = [], 0
        for path, status in _walk(root):
            if stat.S_ISLNK(status.st_mode):
                _refuse_a_link_out(path, root.parent)
            entries.append((path, status))
            size += status.st_size
            if size > MAX_TREE_BYTES or len(entries) > MAX_TREE_FILES:
                limits = f"{MAX_TREE_BYTES >> 20} MiB and {MAX_TREE_FILES} files"
                raise InputError(f"{root}: over the limits of {limits}")
        return {str(path.relative_to(root)): _read(path, status) for path, status in entries}
    except OSError as error:
        raise unreadable(Path(error.filename or root), error) from None


def _walk(root: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Files, links and empty folders. Links are kept as links, and never followed."""
    folders = [root]
    while folders:
        folder = folders.pop()
        children = sorted(folder.iterdir())
        if not children and folder != root:
            yield folder, folder.lstat()
        for path in children:
            if path.name in _STRAY:
                continue
            if stat.S_ISDIR((status := path.lstat()).st_mode):
                folders.append(path)
            else:
                yield path, status


def _read(path: Path, status: os.stat_result) -> File:
    if stat.S_ISDIR(status.st_mode):
        return DIRECTORY
    if stat.S_ISLNK(status.st_mode):
        return File(data=os.readlink(bytes(path)), kind="symlink", mode=0o777)
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path}: not a regular file, a folder or a link")
    return File(data=path.read_bytes(), mode=0o755 if status.st_mode & 0o100 else 0o644)
