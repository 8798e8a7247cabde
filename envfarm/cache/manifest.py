"""The dot-file in each entry, which also marks the folder as envfarm's.

It has two lines of JSON: a short summary, which is all that eviction reads, and the fingerprints.
"""

import json
import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from envfarm.cache.fingerprint import Fingerprint, fingerprint
from envfarm.cache.folders import trash_beside
from envfarm.cache.tree import allocated, walk
from envfarm.scratch import remove_tree

NAME = ".envfarm-entry"

_LARGE_BYTES = 1 << 16
_LARGE_FILES = 16


class Summary(NamedTuple):
    place: str
    """`KIND/NAME`. A copy that a user made under another name is theirs."""
    large_files: list[str]
    """Measured by inode, since other entries may link to them."""
    other_bytes: int


@dataclass(frozen=True)
class Manifest:
    summary: Summary
    files: list[Fingerprint]

    def write(self, folder: Path) -> None:
        rows = [(f.name, f.type, f.size, f.mtime_ns, f.checksum) for f in self.files]
        with (folder / NAME).open("x") as file:
            file.write(f"{json.dumps(self.summary)}\n{json.dumps(rows)}\n")
            file.flush()
            os.fsync(file.fileno())

    def replace(self, entry: Path, descriptor: int) -> None:
        """Only saves later checksums, so a read-only or full disk may refuse it."""
        draft = trash_beside(entry)
        with suppress(OSError):
            draft.mkdir()
            self.write(draft)
            os.rename(draft / NAME, NAME, dst_dir_fd=descriptor)
        remove_tree(draft)


def place_of(entry: Path) -> str:
    return f"{entry.parent.name}/{entry.name}"


def survey(folder: Path, entry: Path) -> Manifest:
    """Describes `folder`, which is about to become `entry`."""
    files, inodes = [], {}
    for name, status in walk(folder, force=True):
        files.append(fingerprint(str(folder), name, status))
        inodes[status.st_ino] = name, status
    large = sorted(
        (allocated(status), name)
        for name, status in inodes.values()
        if stat.S_ISREG(status.st_mode) and allocated(status) >= _LARGE_BYTES
    )[-_LARGE_FILES:]
    other = sum(allocated(status) for _, status in inodes.values()) - sum(s for s, _ in large)
    return Manifest(Summary(place_of(entry), [name for _, name in large], other), files)


def read(entry: Path) -> Manifest:
    """Raises ValueError if the file is garbled."""
    summary, rows = (entry / NAME).read_bytes().splitlines()
    try:
        return Manifest(_parse_summary(summary), [Fingerprint(*row) for row in json.loads(rows)])
    except TypeError as error:
        raise ValueError(error) from None


def read_summary(entry: str) -> Summary:
    """Raises ValueError if the file is garbled."""
    with open(f"{entry}/{NAME}", "rb") as file:
        return _parse_summary(file.readline())


def _parse_summary(line: bytes) -> Summary:
    match json.loads(line):
        case [str(place), list(large_files), int(other_bytes)]:
            return Summary(place, large_files, other_bytes)
    raise ValueError("not a summary")
