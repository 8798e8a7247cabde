"""Copies files and folders out of a VM, as root, a chunk at a time.

The guest's agent serves every call, so a task needs no `tar`. Nothing that it says is trusted.
"""

import errno
import os
import posixpath
import stat
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from pydantic import BaseModel, Field

from envfarm.errors import FarmError, GuestError
from envfarm.farm.line import parse
from envfarm.farm.vm import CHUNK_BYTES, VM

_ENTRY_BYTES = 4096
"""What a name costs a download, even one that is left out, so that names cannot go on for ever."""
_MOST_NAMES = 20_000
_NAMES_A_CALL = 2000
_MOST_NAME_BYTES = 255
_MOST_PATH_BYTES = 1024

Filter = Callable[[str, bool], bool]
"""Whether to take a relative path, given whether it is a folder."""


class _Status(BaseModel):
    mode: int = Field(ge=0, lt=1 << 16)
    size: int = Field(ge=0)


class _Statuses(BaseModel):
    statuses: list[_Status | None]


class Download:
    """One copy to the host, of at most `room` bytes.

    `OSError` is the guest's. The host's own disk raises `FarmError`.
    """

    def __init__(self, vm: VM, room: int) -> None:
        self._vm = vm
        self._room = room
        self.left_out: list[str] = []
        """Each is a path and the reason."""

    async def file(self, source: str, target: Path) -> None:
        status = await _status_of(self._vm, source := self._vm.absolute(source))
        if status.size > self._room:
            raise OSError(errno.EFBIG, "Too large to download; raise download_mib", source)
        if _is_real_folder(target):
            # The guest may have made it, by an earlier download, so this is no fault of the host.
            raise OSError(errno.EISDIR, "Is a directory", str(target))
        with _on_the_host():
            target.parent.mkdir(parents=True, exist_ok=True)
        # A file in /proc claims to be empty.
        await self._copy(source, target, status.mode, status.size or self._room)

    async def folder(
        self, source: str, target: Path, wanted: Filter = lambda *_: True, first: Sequence[str] = ()
    ) -> None:
        """Takes the names in `first`, which no others can crowd out, and then shallow paths."""
        if not stat.S_ISDIR((await _status_of(self._vm, self._vm.absolute(source))).mode):
            raise OSError(errno.ENOTDIR, "Not a directory", source)
        with _on_the_host():
            target.mkdir(parents=True, exist_ok=True)
        root, folders = self._vm.absolute(source), deque([""])
        for name in first:
            with suppress(OSError):
                status = await _status_of(self._vm, posixpath.join(root, name))
                await self._take(root, name, status, target / name)
        while folders and self._room >= 0:
            folder = folders.popleft()
            for name, status in await self._list(root, folder):
                path, has_more = posixpath.join(folder, name), stat.S_ISDIR(status.mode)
                if not wanted(path, has_more):
                    continue
                if problem := await self._take(root, path, status, target / path):
                    self.left_out.append(f"{path[:200]!a} {problem}")
                elif has_more:
                    folders.append(path)
        self.left_out += (f"{folder[:200]!a} is past download_mib" for folder in folders)

    async def _list(self, root: str, folder: str) -> list[tuple[str, _Status]]:
        """Smallest first, so that one large file cannot crowd out the rest."""
        call, found = self._vm.link.call, []
        target = _for_the_agent(posixpath.join(root, folder))
        with suppress(OSError):
            _, listing = await call("file_names", target=target, limit=_MOST_NAMES + 1)
            names = listing.split(b"\0", _MOST_NAMES) if listing else []
            if names[_MOST_NAMES:]:
                self.left_out.append(
                    f"part of {folder[:200]!a}, which has over {_MOST_NAMES} names"
                )
            names = names[:_MOST_NAMES]
            self._room -= len(names) * _ENTRY_BYTES
            for start in range(0, len(names), _NAMES_A_CALL):
                some = names[start : start + _NAMES_A_CALL]
                header, _ = await call("file_statuses", b"\0".join(some), target=target)
                pairs = zip(map(_as_name, some), parse(_Statuses, header).statuses, strict=False)
                found += [(name, status) for name, status in pairs if status]
        return sorted(found, key=lambda entry: entry[1].size)

    async def _take(self, root: str, path: str, status: _Status, target: Path) -> str:
        """Why it was left out, if it was."""
        source = posixpath.join(root, path)
        if len(os.fsencode(path)) > _MOST_PATH_BYTES:
            return f"has a path of over {_MOST_PATH_BYTES} bytes"
        if self._room < (status.size if stat.S_ISREG(status.mode) else 0):
            return "is past download_mib"
        # A folder is never replaced, so every parent of a later path is still a real one.
        is_kept = _is_real_folder(target)
        try:
            if stat.S_ISDIR(status.mode):
                if not is_kept:
                    with _replacing(target):
                        target.mkdir()
            elif is_kept:
                return "is a folder on the host"
            elif stat.S_ISREG(status.mode):
                await self._copy(source, target, status.mode, status.size)
            elif stat.S_ISLNK(status.mode):
                return await self._link(source, target, path.count("/"))
            else:
                return "is not a file, a folder or a link"
        except OSError as error:
            return f"cannot be read: {str(error.strerror)[:100]!a}"
        return ""

    async def _link(self, source: str, target: Path, depth: int) -> str:
        _, to = await self._vm.link.call("file_readlink", paths=[_for_the_agent(source)])
        if not stays_inside(to, depth):
            return "is a link that may lead out"
        with _replacing(target):
            target.symlink_to(os.fsdecode(to))
        return ""

    async def _copy(self, source: str, target: Path, mode: int, most: int) -> None:
        """The first chunk is read first, so a file that cannot be read replaces nothing."""
        chunks = self._chunks(source, most)
        first = await anext(chunks, b"")
        with _replacing(target):
            target.touch(mode & 0o755 | 0o600, exist_ok=False)
        _append(target, first)
        async for chunk in chunks:
            _append(target, chunk)

    async def _chunks(self, path: str, most: int) -> AsyncIterator[bytes]:
        for offset in range(0, most, CHUNK_BYTES):
            size = min(CHUNK_BYTES, most - offset)
            chunk = (await self._vm.link.call("read", path=path, offset=offset, size=size))[1][
                :size
            ]
            self._room -= len(chunk)
            yield chunk
            if len(chunk) < size:
                return


def stays_inside(link: bytes, depth: int) -> bool:
    """For a link `depth` folders down. A `..` after a name could climb out of another link."""
    parts = [part for part in link.split(b"/") if part not in (b"", b".")]
    ups = parts.count(b"..")
    is_plain = 0 < len(link) < _MOST_PATH_BYTES and b"\0" not in link
    is_plain = is_plain and all(len(part) <= _MOST_NAME_BYTES for part in parts)
    return is_plain and not link.startswith(b"/") and ups <= depth and b".." not in parts[ups:]


def not_excluded(patterns: Sequence[str]) -> Filter:
    """As `tar --exclude` has it: a pattern may match from any `/` on, and `*` crosses a `/`."""

    def wanted(path: str, _: bool) -> bool:
        parts = [".", *path.split("/")]
        ends = ("/".join(parts[start:]) for start in range(len(parts)))
        return not any(fnmatchcase(end, pattern) for end in ends for pattern in patterns)

    return wanted


async def _status_of(vm: VM, path: str) -> _Status:
    try:
        header, _ = await vm.link.call("file_status", target=_for_the_agent(path), follow=True)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    return parse(_Status, header)


async def is_folder(vm: VM, path: str) -> bool:
    with suppress(OSError):
        return stat.S_ISDIR((await _status_of(vm, path)).mode)
    return False


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _for_the_agent(path: str) -> str:
    return os.fsencode(path).decode("latin-1")


def _as_name(name: bytes) -> str:
    if name in (b"", b".", b"..") or b"/" in name or len(name) > _MOST_NAME_BYTES:
        raise GuestError("the machine sent a malformed reply")
    return os.fsdecode(name)


def _append(path: Path, data: bytes) -> None:
    with _on_the_host(), path.open("ab") as file:
        file.write(data)


@contextmanager
def _replacing(path: Path) -> Iterator[None]:
    """What was there may be a link from an earlier download."""
    with _on_the_host():
        path.unlink(missing_ok=True)
        yield


@contextmanager
def _on_the_host() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FarmError(f"cannot write a download: {error}") from error
