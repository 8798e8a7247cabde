"""Acts as one of the task's users. The host has turned the names into numbers."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from envfarm.guest.protocol import Reply

Ids = tuple[int, int, list[int]]
"""A user, its group, and all the groups that it is in."""

_ORDINARY = stat.S_IWUSR | stat.S_IROTH


def become(ids: Ids) -> None:
    """For good, in a process that is about to run a program."""
    user, group, groups = ids
    # Otherwise the program could not open /dev/stdout, or its terminal.
    for stream in range(3):
        os.fchown(stream, user, group)
    os.setgroups(groups)
    os.setgid(group)
    os.setuid(user)


@contextmanager
def acting_as(ids: Ids) -> Iterator[None]:
    """The agent has one thread, so nothing else runs without root's rights meanwhile."""
    user, group, groups = ids
    try:
        os.setgroups(groups)
        os.setegid(group)
        os.seteuid(user)
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups([])


def hand_over(root: str, owner: tuple[int, int]) -> Reply:
    """Gives away what is root's only because root made it, in and including `root`."""
    paths = [root]
    while paths:
        # A service may remove its files meanwhile.
        with suppress(FileNotFoundError):
            status = os.lstat(path := paths.pop())
            if _is_ordinary(status):
                os.lchown(path, *owner)
            if stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_IXOTH:
                paths += (f"{path}/{name}" for name in os.listdir(path))
    return {}, b""


def _is_ordinary(status: os.stat_result) -> bool:
    """A private, read-only, set-id or sticky mode was chosen, and so was its owner."""
    special = stat.S_ISVTX if stat.S_ISDIR(status.st_mode) else stat.S_ISUID | stat.S_ISGID
    return status.st_uid == 0 and status.st_mode & (_ORDINARY | special) == _ORDINARY
