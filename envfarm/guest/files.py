"""Calls on single files. They refuse pipes and devices, which could block the agent."""

import errno
import os
import stat
from io import BufferedReader

from envfarm.guest.protocol import Reply


def open_regular(path: str, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o644)
    mode = os.fstat(descriptor).st_mode
    if stat.S_ISREG(mode):
        return descriptor
    os.close(descriptor)
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, "Is a directory")
    raise OSError(errno.EINVAL, "Not a regular file")


def open_to_read(path: str) -> BufferedReader:
    return open(path, "rb", opener=open_regular)


def read(path: str, offset: int, size: int) -> Reply:
    with open_to_read(path) as file:
        if offset:
            file.seek(offset)
        return {}, file.read(size) or b""


def write(path: str, append: bool, data: bytes = b"") -> Reply:
    if not os.path.lexists(parent := os.path.dirname(path)):
        os.makedirs(parent)
    with open(path, "ab" if append else "wb", opener=open_regular) as file:
        file.write(data)
    return {}, b""


def write_text(path: str, text: str) -> None:
    with open(path, "w", opener=open_regular) as file:
        file.write(text)


def list_directory(path: str, limit: int) -> Reply:
    with os.scandir(path) as entries:
        names = sorted(entry.name + "/" * entry.is_dir() for entry in entries)
    return {"lines": names[:limit], "more": len(names) > limit}, b""
