"""Calls on single files. They refuse pipes and devices, which could block the agent."""

import errno
import os
import stat
from contextlib import suppress
from io import BufferedReader

from envfarm.guest.protocol import Reply

# What a file in /sys claims to hold, in no block.
_PAGE_BYTES = 4096


def open_sized(path: str, flags: int) -> tuple[int, int]:
    """A descriptor, and the file's size. Under emulation, a file object costs more than its I/O."""
    descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o644)
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode):
        return descriptor, status.st_size
    os.close(descriptor)
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "Is a directory")
    raise OSError(errno.EINVAL, "Not a regular file")


def open_regular(path: str, flags: int) -> int:
    return open_sized(path, flags)[0]


def open_to_read(path: str) -> BufferedReader:
    return open(path, "rb", opener=open_regular)


def read(path: str, offset: int, size: int) -> Reply:
    descriptor, file_size = open_sized(path, os.O_RDONLY)
    try:
        # A file in /proc claims to be empty.
        wanted = min(size, max(file_size - offset, 0)) if file_size else size
        return {}, read_up_to(descriptor, wanted, offset)
    finally:
        os.close(descriptor)


def read_up_to(descriptor: int, size: int, offset: int) -> bytes:
    data = b""
    with suppress(BlockingIOError):
        while len(data) < size and (more := os.pread(descriptor, size - len(data), offset)):
            data, offset = data + more, offset + len(more)
    return data


def write_all(descriptor: int, data: bytes, offset: int) -> None:
    while (written := os.pwrite(descriptor, data, offset)) < len(data):
        data, offset = data[written:], offset + written


def reserve(descriptor: int, start: int, end: int) -> os.stat_result:
    """Makes sure that this range can be written. If the disk is full, the file stays as it was."""
    status = os.fstat(descriptor)
    has_holes = status.st_blocks * 512 < status.st_size and status.st_size > _PAGE_BYTES
    if end > start and (end > status.st_size or has_holes):
        try:
            os.posix_fallocate(descriptor, start, end - start)
        except OSError as error:
            # Any other error is from a file system that cannot reserve.
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                os.ftruncate(descriptor, status.st_size)
                raise
    return status


def write(path: str, offset: int, size: int, data: bytes = b"") -> Reply:
    """One chunk of `size` bytes. The first gets room for all, if there is content to lose."""
    if not os.path.lexists(parent := os.path.dirname(path)):
        os.makedirs(parent)
    descriptor, old_size = open_sized(path, os.O_WRONLY | os.O_CREAT)
    try:
        if old_size and not offset:
            reserve(descriptor, 0, size)
        write_all(descriptor, data, offset)
        if size < old_size:
            os.ftruncate(descriptor, size)
    finally:
        os.close(descriptor)
    return {}, b""


def write_text(path: str, text: str) -> None:
    with open(path, "w", opener=open_regular) as file:
        file.write(text)


def list_directory(path: str, limit: int) -> Reply:
    with os.scandir(path) as entries:
        names = sorted(entry.name + "/" * entry.is_dir() for entry in entries)
    return {"lines": names[:limit], "more": len(names) > limit}, b""
