"""SFTP and scp on a guest's files.

The base class serves the host's files. It reaches them through `map_path`, which is refused here,
so an operation that a later asyncssh adds is refused too.
"""

import errno
import os
import posixpath
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any

import asyncssh
from asyncssh import SFTPAttrs, SFTPName, SFTPVFSAttrs
from pydantic import BaseModel, Field

from envfarm.farm.line import parse
from envfarm.farm.ssh.visit import Opened, Visit
from envfarm.guest.protocol import Reply

MOST_NAMES = 100_000
_NAMES_A_CALL = 128
_CHUNK_BYTES = 1 << 20
_LONGEST_NAME, _LONGEST_PATH = 255, 4096
_LATEST_TIME = (1 << 32) - 1
_OPEN_FLAGS = {
    asyncssh.FXF_APPEND: os.O_APPEND,
    asyncssh.FXF_CREAT: os.O_CREAT,
    asyncssh.FXF_TRUNC: os.O_TRUNC,
    asyncssh.FXF_EXCL: os.O_EXCL,
}

_UInt32 = Annotated[int, Field(ge=0, lt=1 << 32)]
_UInt64 = Annotated[int, Field(ge=0, lt=1 << 64)]


class _Status(BaseModel):
    mode: int = Field(ge=0, lt=1 << 16)
    inode: _UInt64
    device: _UInt64
    links: _UInt32
    owner: tuple[_UInt32, _UInt32]
    size: _UInt64
    times: tuple[int, int]

    def as_local(self) -> os.stat_result:
        accessed, modified = (min(max(time, 0), _LATEST_TIME) for time in self.times)
        identity = (self.mode, self.inode, self.device, self.links, *self.owner, self.size)
        times = {"atime": accessed, "mtime": modified, "ctime": modified}
        exact = {f"st_{name}_ns": time * 10**9 for name, time in times.items()}
        return os.stat_result((*identity, *times.values()), exact)


class _Statuses(BaseModel):
    statuses: list[_Status | None] = Field(max_length=_NAMES_A_CALL)


class _Written(BaseModel):
    written: int = Field(gt=0)


class _Volume(BaseModel):
    bsize: _UInt64
    frsize: _UInt64
    blocks: _UInt64
    bfree: _UInt64
    bavail: _UInt64
    files: _UInt64
    ffree: _UInt64
    favail: _UInt64
    namemax: _UInt64


@dataclass(frozen=True)
class _File:
    stream: int

    def seek(self, offset: int, whence: int) -> int:
        """asyncssh looks for holes with this. It is told that there are none."""
        return offset if whence == os.SEEK_DATA else 1 << 63


class GuestFiles(asyncssh.SFTPServer):
    """Relative paths start in the workspace, and calls act as the task's user."""

    def __init__(self, channel: asyncssh.SSHServerChannel[bytes], visit: Visit) -> None:
        super().__init__(channel)
        self._visit = visit

    def map_path(self, path: bytes) -> bytes:
        raise asyncssh.SFTPOpUnsupported("The gateway does not support this operation")

    def format_user(self, uid: int | None) -> str:
        """The host's names for its users mean nothing in the guest."""
        return "root" if uid == 0 else str(uid)

    def format_group(self, gid: int | None) -> str:
        return self.format_user(gid)

    def exit(self) -> None:
        """scp fails unless its server ends with a status."""
        self.channel.exit(0)

    async def open(self, path: bytes, pflags: int, attrs: SFTPAttrs) -> _File:
        flags = sum(flag for asked, flag in _OPEN_FLAGS.items() if pflags & asked)
        if pflags & asyncssh.FXF_WRITE:
            flags |= os.O_RDWR if pflags & asyncssh.FXF_READ else os.O_WRONLY
        header, _ = await self._call(
            "file_open", path, visitor=self._visit.number, flags=flags, mode=attrs.permissions
        )
        return _File(parse(Opened, header).stream)

    async def close(self, file_obj: Any) -> None:
        await self._visit.tell("close", stream=file_obj.stream)

    async def read(self, file_obj: Any, offset: int, size: int) -> bytes:
        size = min(size, _CHUNK_BYTES)
        return (await self._call("file_read", file_obj, offset=offset, size=size))[1][:size]

    async def write(self, file_obj: Any, offset: int, data: bytes) -> int:
        done = 0
        while chunk := data[done : done + _CHUNK_BYTES]:
            header, _ = await self._call("file_write", file_obj, chunk, offset=offset + done)
            done += parse(_Written, header).written
        return len(data)

    async def fsync(self, file_obj: Any) -> None:
        await self._call("file_sync", file_obj)

    async def stat(self, path: bytes) -> os.stat_result:
        return await self._status(path, follow=True)

    async def lstat(self, path: bytes) -> os.stat_result:
        return await self._status(path, follow=False)

    async def fstat(self, file_obj: Any) -> os.stat_result:
        return await self._status(file_obj, follow=True)

    async def setstat(self, path: bytes, attrs: SFTPAttrs) -> None:
        await self._change(path, attrs, follow=True)

    async def lsetstat(self, path: bytes, attrs: SFTPAttrs) -> None:
        await self._change(path, attrs, follow=False)

    async def fsetstat(self, file_obj: Any, attrs: SFTPAttrs) -> None:
        await self._change(file_obj, attrs, follow=True)

    async def statvfs(self, path: bytes) -> SFTPVFSAttrs:
        volume = parse(_Volume, (await self._call("file_volume", path))[0])
        return SFTPVFSAttrs(**volume.model_dump())

    async def fstatvfs(self, file_obj: Any) -> SFTPVFSAttrs:
        return await self.statvfs(file_obj)

    async def scandir(self, path: bytes) -> AsyncIterator[SFTPName[bytes]]:
        names = [b".", b"..", *await self._names(path)]
        for start in range(0, len(names), _NAMES_A_CALL):
            batch = names[start : start + _NAMES_A_CALL]
            header, _ = await self._call("file_statuses", path, b"\0".join(batch))
            for name, status in zip(batch, parse(_Statuses, header).statuses, strict=False):
                if status:
                    yield SFTPName(name, attrs=SFTPAttrs.from_local(status.as_local()))

    async def mkdir(self, path: bytes, attrs: SFTPAttrs) -> None:
        mode = 0o777 if attrs.permissions is None else attrs.permissions & 0o7777
        await self._call("file_mkdir", path, mode=mode)

    async def rmdir(self, path: bytes) -> None:
        await self._on_paths("file_rmdir", path)

    async def remove(self, path: bytes) -> None:
        await self._on_paths("file_remove", path)

    async def rename(self, oldpath: bytes, newpath: bytes) -> None:
        await self._on_paths("file_rename", oldpath, newpath)

    async def posix_rename(self, oldpath: bytes, newpath: bytes) -> None:
        await self._on_paths("file_replace", oldpath, newpath)

    async def link(self, oldpath: bytes, newpath: bytes) -> None:
        await self._on_paths("file_link", oldpath, newpath)

    async def symlink(self, oldpath: bytes, newpath: bytes) -> None:
        paths = [oldpath.decode("latin-1"), self._in_guest(newpath)]
        await self._ask("file_symlink", b"", newpath, paths=paths)

    async def readlink(self, path: bytes) -> bytes:
        return await self._on_paths("file_readlink", path)

    async def realpath(self, path: bytes) -> bytes:
        return await self._on_paths("file_realpath", path)

    async def _status(self, target: bytes | _File, follow: bool) -> os.stat_result:
        header, _ = await self._call("file_status", target, follow=follow)
        return parse(_Status, header).as_local()

    async def _change(self, target: bytes | _File, attrs: SFTPAttrs, follow: bool) -> None:
        owner, times = (attrs.uid, attrs.gid), (attrs.atime, attrs.mtime)
        await self._call(
            "file_change",
            target,
            follow=follow,
            size=attrs.size,
            owner=None if None in owner else owner,
            mode=attrs.permissions,
            times=None if None in times else times,
        )

    async def _names(self, path: bytes) -> list[bytes]:
        _, joined = await self._call("file_names", path, limit=MOST_NAMES + 1)
        if joined.count(b"\0") >= MOST_NAMES:
            raise OSError(errno.EFBIG, f"Over the limit of {MOST_NAMES} names in a folder", path)
        return list(filter(_is_plain_name, joined.split(b"\0")))

    async def _on_paths(self, operation: str, *paths: bytes) -> bytes:
        _, result = await self._ask(
            operation, b"", paths[0], paths=list(map(self._in_guest, paths))
        )
        return result[:_LONGEST_PATH]

    async def _call(
        self, operation: str, target: bytes | _File, data: bytes = b"", **arguments: Any
    ) -> Reply:
        if isinstance(target, _File):
            return await self._ask(operation, data, None, target=target.stream, **arguments)
        return await self._ask(operation, data, target, target=self._in_guest(target), **arguments)

    async def _ask(
        self, operation: str, data: bytes, name: bytes | None, **arguments: Any
    ) -> Reply:
        try:
            return await self._visit.link.call_as_user(operation, data, **arguments)
        except OSError as error:
            # In scp's old protocol, a line break in a message would start a command.
            code, message = error.errno or errno.EIO, str(error.strerror)
            raise OSError(
                code, message if message.isprintable() else os.strerror(code), name
            ) from None

    def _in_guest(self, path: bytes) -> str:
        if len(path) > _LONGEST_PATH:
            raise OSError(errno.ENAMETOOLONG, "File name too long")
        workspace = self._visit.link.context.workspace
        return posixpath.join(workspace.encode(), path).decode("latin-1")


def _is_plain_name(name: bytes) -> bool:
    """Any other could lead a client's recursive copy out of its folder."""
    return 0 < len(name) <= _LONGEST_NAME and b"/" not in name and name not in (b".", b"..")
