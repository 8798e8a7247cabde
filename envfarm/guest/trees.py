"""Lays file trees down. Links are never followed."""

import os
import shutil
import stat
import time
from contextlib import suppress

from envfarm.guest.protocol import Reply

KINDS = {stat.S_IFREG: "file", stat.S_IFLNK: "symlink", stat.S_IFDIR: "directory"}
_CACHES = ("__pycache__", ".pytest_cache")
_BYTECODE = (".pyc", ".pyo")

Entry = tuple[str, str, int, int]
"""A path, a kind, a mode and the size of its share of the payload."""


def put(
    root: str,
    entries: list[Entry],
    age: float,
    owner: tuple[int, int] | None = None,
    data: bytes = b"",
) -> Reply:
    """Besides the kinds of file, `deleted` removes a path and `more` appends to one.

    `touched` dates a file after the entries before it, as the clock's own ticks are too coarse to.
    """
    if not os.path.isdir(root):
        _make_root(root, owner)
    offset, first_ns = 0, time.time_ns() - 1000 * len(entries)
    for number, (relative, kind, mode, size) in enumerate(entries):
        if kind == "touched":
            if status_of(root, relative):
                times = (first_ns + 1000 * number,) * 2
                os.utime(f"{root}/{relative}", ns=times, follow_symlinks=False)
            continue
        *folders, name = relative.split("/")
        path = root
        for folder in folders:
            if not is_directory(path := f"{path}/{folder}"):
                if kind == "deleted":
                    break
                _make_directory(path)
                if owner:
                    os.lchown(path, *owner)
        else:
            _put_entry(f"{path}/{name}", kind, mode, data[offset : offset + size], age)
            if owner and kind != "deleted":
                os.lchown(f"{path}/{name}", *owner)
        offset += size
    return {}, b""


def date(root: str, times: dict[str, int]) -> Reply:
    """Sets the modification times of files that were just put, in seconds."""
    for relative, seconds in times.items():
        os.utime(f"{root}/{relative}", (seconds, seconds), follow_symlinks=False)
    return {}, b""


def _make_root(path: str, owner: tuple[int, int] | None) -> None:
    if not os.path.isdir(parent := os.path.dirname(path)):
        _make_root(parent, owner)
    if not os.path.isdir(path):
        os.mkdir(path)
        if owner:
            os.lchown(path, *owner)


def _put_entry(path: str, kind: str, mode: int, data: bytes, age: float) -> None:
    if kind == "directory":
        _make_directory(path)
        os.chmod(path, mode)
        return
    in_place = kind == "file" and _is_plain_data(path)
    if kind != "more" and not in_place:
        remove(path)
    if kind == "symlink":
        os.symlink(data, path)
    elif kind != "deleted":
        with open(path, "r+b" if in_place else "ab") as file:
            file.write(data)
            if in_place:
                file.truncate()
        os.chmod(path, mode)
        os.utime(path, (time.time() - age,) * 2)


def _is_plain_data(path: str) -> bool:
    """A service may hold it open, and must go on seeing it. A program is replaced instead."""
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return False
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and not status.st_mode & 0o111


def is_directory(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def status_of(root: str, relative: str) -> os.stat_result | None:
    """None for a path that a scan would not find, whatever is wrong with it."""
    path = root
    for name in relative.split("/"):
        if not is_directory(path):
            return None
        path = f"{path}/{name}"
    try:
        status = os.lstat(path)
    except (OSError, ValueError):
        return None
    return status if stat.S_IFMT(status.st_mode) in KINDS else None


def _make_directory(path: str) -> None:
    if not is_directory(path):
        remove(path)
        os.mkdir(path)


def remove(path: str) -> None:
    if is_directory(path):
        shutil.rmtree(path)
    else:
        with suppress(FileNotFoundError):
            os.unlink(path)


def is_bytecode(name: str) -> bool:
    return name in _CACHES or name.endswith(_BYTECODE)
