"""What one file was like when it was built, and whether it still is."""

import errno
import os
import stat
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

_BLOCK = 1 << 16
_ZEROS = bytes(_BLOCK)


@dataclass(slots=True)
class Fingerprint:
    """Leaves out mode, ctime and link count, which users of an entry change."""

    name: str
    type: int
    size: int
    mtime_ns: int
    checksum: int | None
    """None for what has no content, or none that this user can read."""

    def fault(self, folder: str) -> str | None:
        """Takes on a new mtime that proves harmless, so that the next check is quick again."""
        path = f"{folder}/{self.name}"
        try:
            status = os.lstat(path)
            if stat.S_IFMT(status.st_mode) != self.type:
                return f"{self.name} was replaced"
            if self.type != stat.S_IFDIR and status.st_size != self.size:
                return f"{self.name} has {status.st_size} bytes, not {self.size}"
            if self.checksum is not None and status.st_mtime_ns != self.mtime_ns:
                if _checksum(path, self.type) not in (self.checksum, None):
                    return f"{self.name} was overwritten"
                self.mtime_ns = status.st_mtime_ns
        except (FileNotFoundError, NotADirectoryError):
            return f"{self.name} is missing"
        except PermissionError:
            pass
        return None


def fingerprint(folder: str, name: str, status: os.stat_result) -> Fingerprint:
    kind = stat.S_IFMT(status.st_mode)
    checksum = _checksum(f"{folder}/{name}", kind)
    return Fingerprint(name, kind, status.st_size, status.st_mtime_ns, checksum)


def _checksum(path: str, kind: int) -> int | None:
    """A CRC, because it guards against accidents only and covers gigabytes."""
    if kind == stat.S_IFLNK:
        return zlib.crc32(os.fsencode(os.readlink(path)))
    if kind != stat.S_IFREG or not os.access(path, os.R_OK):
        return None
    total = 0
    with open(path, "rb", buffering=0) as file:
        for offset, block in _nonzero_blocks(file.fileno()):
            total = zlib.crc32(block, zlib.crc32(offset.to_bytes(8), total))
    return total


def _nonzero_blocks(descriptor: int) -> Iterator[tuple[int, bytes]]:
    """The same for any copy of a file, wherever the copy has its holes."""
    offset = 0
    while True:
        try:
            offset = os.lseek(descriptor, offset, os.SEEK_DATA) // _BLOCK * _BLOCK
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        if not _ZEROS.startswith(block := os.pread(descriptor, _BLOCK, offset)):
            yield offset, block
        offset += _BLOCK
