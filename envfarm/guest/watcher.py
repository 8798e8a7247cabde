"""Reports what changed in a tree since it was marked. Links are never followed."""

import errno
import os
import stat
import time
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from envfarm.guest.protocol import Reply
from envfarm.guest.trees import KINDS, Entry, is_bytecode, is_directory, remove, status_of

_INLINE_BYTES = 1 << 20
# The kernel dates files by a clock that lags by up to a tick.
_CLOCK_SLACK_NS = 20_000_000

_Found = list[tuple[str, os.stat_result]]


class _Mark(NamedTuple):
    signature: tuple[int, ...]
    checksum: int | None
    """None for a file that is still the image's. Opening one to write changes its signature."""

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.signature[0])

    def fits(self, path: str, status: os.stat_result) -> bool:
        if self.signature != _signature(status):
            return False
        return self.checksum is None or self.checksum == _checksum(path, status)


class Watcher:
    def __init__(self, image: int | None = None) -> None:
        """`image` is the open root of the read-only layer."""
        self._image = image
        self._root = ""
        self._marked: dict[str, _Mark] = {}
        self._marked_ns = 0
        self._files = 0

    def mark(self, root: str, only: list[str] | None = None) -> Reply:
        """Replies with the number of files and links.

        Given `only`, nothing but those paths has been written since the last mark, if there is one.
        """
        if (real := os.path.realpath(root)) != root:
            raise OSError(errno.ELOOP, f"{root} is a link to {real}; set `workdir` to that")
        if only is None or root != self._root or not self._update(only):
            self._root, self._marked_ns = root, time.time_ns() - _CLOCK_SLACK_NS
            self._marked = {path: self._mark_of(path, status) for path, status in _scan(root)}
            self._files = sum(not mark.is_folder for mark in self._marked.values())
        return {"files": self._files}, b""

    def _update(self, paths: list[str]) -> bool:
        """False if a scan is needed, or is cheaper."""
        if paths and not self._marked:
            return False
        for path in paths:
            if not (status := status_of(self._root, path)):
                return False
            old, new = self._marked.get(path), self._mark_of(path, status)
            if old and old.is_folder != new.is_folder:
                return False
            self._marked[path] = new
            self._files += not (old or new.is_folder)
        return True

    def _mark_of(self, path: str, status: os.stat_result) -> _Mark:
        path = f"{self._root}/{path}"
        is_the_images = stat.S_ISREG(status.st_mode) and self._is_in_the_image(path, status)
        return _Mark(_signature(status), None if is_the_images else _checksum(path, status))

    def _is_in_the_image(self, path: str, status: os.stat_result) -> bool:
        try:
            original = os.lstat(path.lstrip("/"), dir_fd=self._image) if self._image else None
        except OSError:
            return False
        return original is not None and _signature(original) == _signature(status)

    def changes(
        self, root: str, limit: int, paths: list[str] | None = None, drop_bytecode: bool = False
    ) -> Reply:
        """What differs from the mark, oldest first. Given `paths`, those that exist instead."""
        if paths is not None:
            return _report(root, [(p, status) for p in paths if (status := status_of(root, p))], [])
        if drop_bytecode:
            self._drop_bytecode(root)
        found: _Found = []
        unseen = dict(self._marked)
        for path, status in _scan(root):
            if (mark := unseen.pop(path, None)) and mark.fits(f"{root}/{path}", status):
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
            names = os.listdir(cache) if is_directory(cache) else []
            paths = (cache, *(f"{cache}/{name}" for name in names))
            if any(os.lstat(path).st_ctime_ns >= self._marked_ns for path in paths):
                remove(cache)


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
    kind = KINDS[stat.S_IFMT(status.st_mode)]
    if kind != "file":
        return kind, os.readlink(os.fsencode(path)) if kind == "symlink" else b""
    if status.st_size > room:
        return "large", b""
    with open(path, "rb") as file:
        return kind, file.read(status.st_size)


def _scan(root: str) -> Iterator[tuple[str, os.stat_result]]:
    prefixes = [""] if is_directory(root) else []
    while prefixes:
        prefix = prefixes.pop()
        with os.scandir(f"{root}/{prefix}") as entries:
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                if is_bytecode(entry.name) or stat.S_IFMT(status.st_mode) not in KINDS:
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
