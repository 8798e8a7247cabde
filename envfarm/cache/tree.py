"""Walks a folder without following its links."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path


def walk(root: Path, *, force: bool = False) -> Iterator[tuple[str, os.stat_result]]:
    """Skips what it cannot read. With `force`, closed folders are opened for the walk's length."""
    with ExitStack() as modes:
        pending = [""]
        while pending:
            for name, status in _children(root, pending.pop()):
                yield name, status
                if stat.S_ISDIR(status.st_mode):
                    pending.append(f"{name}/")
                    if force and ~status.st_mode & 0o500:
                        with suppress(PermissionError):
                            os.chmod(root / name, status.st_mode | 0o500)
                            modes.callback(os.chmod, root / name, status.st_mode)


def allocated(status: os.stat_result) -> int:
    return status.st_blocks * 512


def unshared_bytes(root: Path) -> int:
    """What deleting the folder would free."""
    statuses = (status for _, status in walk(root))
    return sum(allocated(s) for s in statuses if s.st_nlink == 1 or stat.S_ISDIR(s.st_mode))


def _children(root: Path, prefix: str) -> list[tuple[str, os.stat_result]]:
    with suppress(PermissionError, FileNotFoundError), os.scandir(f"{root}/{prefix}") as children:
        return [(prefix + child.name, child.stat(follow_symlinks=False)) for child in children]
    return []
