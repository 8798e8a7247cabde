"""The file calls that SFTP needs. Only regular files open, since others could block the agent.

A path is bytes, and travels as Latin-1. Where a call takes a `target`, that is a path or a stream.
"""

import errno
import itertools
import os
from collections.abc import Callable
from functools import partial

from envfarm.guest.caller import Immediate
from envfarm.guest.files import open_regular
from envfarm.guest.protocol import Header, Reply
from envfarm.guest.streams import Streams
from envfarm.guest.visitors import Visitors

_UMASK = 0o022
_VOLUME_FIELDS = ("bsize", "frsize", "blocks", "bfree", "bavail", "files", "ffree", "favail")


class Transfers:
    def __init__(self, streams: Streams, visitors: Visitors) -> None:
        self._streams = streams
        self._visitors = visitors
        self.immediate: dict[str, Immediate] = {
            "file_open": self._open,
            "file_read": self._read,
            "file_write": self._write,
            "file_sync": self._sync,
            "file_status": self._status,
            "file_change": self._change,
            "file_volume": self._volume,
            "file_names": _names,
            "file_statuses": _statuses,
            "file_mkdir": _make_directory,
            "file_rmdir": partial(_on_paths, os.rmdir),
            "file_remove": partial(_on_paths, os.remove),
            "file_rename": partial(_on_paths, _rename_to_new_name),
            "file_replace": partial(_on_paths, os.replace),
            "file_link": partial(_on_paths, os.link),
            "file_symlink": partial(_on_paths, os.symlink),
            "file_readlink": partial(_on_paths, os.readlink),
            "file_realpath": partial(_on_paths, os.path.realpath),
        }

    def _open(self, visitor: int, target: str, flags: int, mode: int | None) -> Reply:
        is_new = not os.path.exists(path := os.fsdecode(_raw(target)))
        stream = self._visitors.add(visitor, descriptor := open_regular(path, flags))
        if is_new and mode is not None:
            os.fchmod(descriptor, mode & 0o7777 & ~_UMASK)
        return {"stream": stream}, b""

    def _read(self, target: int, offset: int, size: int) -> Reply:
        return {}, os.pread(self._streams.descriptor(target), size, offset)

    def _write(self, target: int, offset: int, data: bytes) -> Reply:
        return {"written": os.pwrite(self._streams.descriptor(target), data, offset)}, b""

    def _sync(self, target: int) -> Reply:
        os.fsync(self._streams.descriptor(target))
        return {}, b""

    def _status(self, target: str | int, follow: bool) -> Reply:
        return _described(os.stat(self._located(target), follow_symlinks=follow)), b""

    def _change(
        self,
        target: str | int,
        follow: bool,
        size: int | None,
        owner: tuple[int, int] | None,
        mode: int | None,
        times: tuple[int, int] | None,
    ) -> Reply:
        file = self._located(target)
        if not follow and (size, mode) != (None, None) and os.path.islink(file):
            raise OSError(errno.EOPNOTSUPP, "A symbolic link has no size or mode to set")
        if size is not None:
            os.truncate(file, size)
        if owner:
            os.chown(file, *owner, follow_symlinks=follow)
        if mode is not None:
            os.chmod(file, mode & 0o7777)
        if times:
            os.utime(file, (times[0], times[1]), follow_symlinks=follow)
        return {}, b""

    def _volume(self, target: str | int) -> Reply:
        volume = os.statvfs(self._located(target))
        return {name: getattr(volume, f"f_{name}") for name in (*_VOLUME_FIELDS, "namemax")}, b""

    def _located(self, target: str | int) -> bytes | int:
        return _raw(target) if isinstance(target, str) else self._streams.descriptor(target)


def _raw(path: str) -> bytes:
    return path.encode("latin-1")


def _on_paths(call: Callable[..., bytes | None], paths: list[str]) -> Reply:
    return {}, call(*map(_raw, paths)) or b""


def _rename_to_new_name(old: bytes, new: bytes) -> None:
    if os.path.lexists(new):
        raise OSError(errno.EEXIST, "File exists")
    os.rename(old, new)


def _make_directory(target: str, mode: int) -> Reply:
    os.mkdir(_raw(target), mode)
    return {}, b""


def _names(target: str, limit: int) -> Reply:
    with os.scandir(_raw(target)) as entries:
        return {}, b"\0".join(entry.name for entry in itertools.islice(entries, limit))


def _statuses(target: str, data: bytes) -> Reply:
    """Of the names in a folder. One that has gone has none."""

    def status(name: bytes) -> Header | None:
        try:
            return _described(os.lstat(os.path.join(_raw(target), name)))
        except OSError:
            return None

    return {"statuses": list(map(status, data.split(b"\0")))}, b""


def _described(status: os.stat_result) -> Header:
    mode, inode, device, links, user, group, size, accessed, modified, _ = status
    return {
        "mode": mode,
        "inode": inode,
        "device": device,
        "links": links,
        "owner": (user, group),
        "size": size,
        "times": (accessed, modified),
    }
