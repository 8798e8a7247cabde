"""Lays file trees down, and reports what changed in one. Links are never followed."""

import errno
import os
import shutil
import stat
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress

from envfarm.guest.protocol import Reply

_KINDS = {stat.S_IFREG: "file", stat.S_IFLNK: "symlink", stat.S_IFDIR: "directory"}
_CACHES = ("__pycache__", ".pytest_cache")
_BYTECODE = (".pyc", ".pyo")
_INLINE_BYTES = 1 << 20
# The kernel dates files by a clock that lags by up to a tick.
_CLOCK_SLACK_NS = 20_000_000

Entry = tuple[str, str, int, int]
"""A path, a kind, a mode and the size of its share of the payload."""
_Found = list[tuple[str, os.stat_result]]


def put(root: str, entries: list[Entry], age: float, data: bytes = b"") -> Reply:
    """Besides the kinds of file, `deleted` removes a path and `more` appends to one.

    `touched` dates a file after the entries before it, as the clock's own ticks are too coarse to.
    """
    os.makedirs(root, exist_ok=True)
    offset, first_ns = 0, time.time_ns() - 1000 * len(entries)
    for number, (relative, kind, mode, size) in enumerate(entries):
        if kind == "touched":
            if _status(root, relative):
                times = (first_ns + 1000 * number,) * 2
                os.utime(f"{root}/{relative}", ns=times, follow_symlinks=False)
            continue
        *folders, name = relative.split("/")
        path = root
        for folder in folders:
            if not _is_directory(path := f"{path}/{folder}"):
                if kind == "deleted":
                    break
                _make_directory(path)
        else:
            _put_entry(f"{path}/{name}", kind, mode, data[offset : offset + size], age)
        offset += size
    return {}, b""


def _put_entry(path: str, kind: str, mode: int, data: bytes, age: float) -> None:
    if kind == "directory":
        _make_directory(path)
        os.chmod(path, mode)
        return
    in_place = kind == "file" and _is_plain_data(path)
    if kind != "more" and not in_place:
        _remove(path)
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


def _is_directory(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _status(root: str, relative: str) -> os.stat_result | None:
    """None for a path that a scan would not find, whatever is wrong with it."""
    path = root
    for name in relative.split("/"):
        if not _is_directory(path):
            return None
        path = f"{path}/{name}"
    try:
        status = os.lstat(path)
    except (OSError, ValueError):
        return None
    return status if stat.S_IFMT(status.st_mode) in _KINDS else None


def _make_directory(path: str) -> None:
    if not _is_directory(path):
        _remove(path)
        os.mkdir(path)


def _remove(path: str) -> None:
    if _is_directory(path):
        shutil.rmtree(path)
    else:
        with suppress(FileNotFoundError):
            os.unlink(path)


class Watcher:
    def __init__(self) -> None:
        self._marked: dict[str, tuple[tuple[int, ...], int]] = {}
        self._marked_ns = 0
        self._files = 0

    def mark(self, root: str, keep: bool = False) -> Reply:
        """Replies with the number of files and links. With `keep`, the last mark stands."""
        if not keep:
            self._marked_ns = time.time_ns() - _CLOCK_SLACK_NS
            self._marked = {
                path: (_signature(status), _checksum(f"{root}/{path}", status))
                for path, status in _scan(root)
            }
            self._files = sum(not stat.S_ISDIR(mark[0][0]) for mark in self._marked.values())
        return {"files": self._files}, b""

    def changes(
        self, root: str, limit: int, paths: list[str] | None = None, drop_bytecode: bool = False
    ) -> Reply:
        """What differs from the mark, oldest first. Given `paths`, those that exist instead."""
        if paths is not None:
            return _report(root, [(p, status) for p in paths if (status := _status(root, p))], [])
        if drop_bytecode:
            self._drop_bytecode(root)
        found: _Found = []
        unseen = dict(self._marked)
        for path, status in _scan(root):
            signature, checksum = unseen.pop(path, (None, None))
            if signature == _signature(status) and checksum == _checksum(f"{root}/{path}", status):
                continue
            if len(found) == limit:
                raise OSError(errno.EFBIG, f"more than {limit} files changed")
            found.append((path, status))
        found.sort(key=lambda item: (item[1].st_mtime_ns, item[0]))
        return _report(root, found, list(unseen))

    def _drop_bytecode(self, root: str) -> None:
        """Set-up's is kept, since compiling a large library again is slow."""
        folders = [f"{root}/{path}" for path, status in _scan(root) if stat.S_ISDIR(status.st_mode)]
        for cache in filter(os.path.lexists, (f"{f}/__pycache__" for f in (root, *folders))):
            names = os.listdir(cache) if _is_directory(cache) else []
            paths = (cache, *(f"{cache}/{name}" for name in names))
            if any(os.lstat(path).st_ctime_ns >= self._marked_ns for path in paths):
                _remove(cache)


def _report(root: str, found: _Found, deleted: list[str]) -> Reply:
    """A file that does not fit in the reply gets the kind `large`, and its size on disk."""
    entries: list[Entry] = []
    payload = bytearray()
    for path, status in found:
        kind, data = _content(f"{root}/{path}", status, _INLINE_BYTES - len(payload))
        size = status.st_size if kind == "large" else len(data)
        entries.append((path, kind, status.st_mode & 0o777, size))
        payload += data
    entries += [(path, "deleted", 0, 0) for path in deleted]
    return {"entries": entries}, bytes(payload)


def _content(path: str, status: os.stat_result, room: int) -> tuple[str, bytes]:
    kind = _KINDS[stat.S_IFMT(status.st_mode)]
    if kind != "file":
        return kind, os.readlink(os.fsencode(path)) if kind == "symlink" else b""
    if status.st_size > room:
        return "large", b""
    with open(path, "rb") as file:
        return kind, file.read(status.st_size)


def is_bytecode(name: str) -> bool:
    return name in _CACHES or name.endswith(_BYTECODE)


def _scan(root: str) -> Iterator[tuple[str, os.stat_result]]:
    prefixes = [""] if _is_directory(root) else []
    while prefixes:
        prefix = prefixes.pop()
        with os.scandir(f"{root}/{prefix}") as entries:
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                if is_bytecode(entry.name) or stat.S_IFMT(status.st_mode) not in _KINDS:
                    continue
                yield prefix + entry.name, status
                if stat.S_ISDIR(status.st_mode):
                    prefixes.append(f"{prefix}{entry.name}/")


def _checksum(path: str, status: os.stat_result) -> int:
    """A write through a memory map can leave a file's times as they were."""
    checksum = 0
    if stat.S_ISREG(status.st_mode):
        with open(path, "rb") as file:
            while block := file.read(1 << 16):
                checksum = zlib.crc32(block, checksum)
    return checksum


def _signature(status: os.stat_result) -> tuple[int, ...]:
    if stat.S_ISDIR(status.st_mode):
        return (status.st_mode,)
    return status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns
