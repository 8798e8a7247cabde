"""Keeps each command and all that it starts together, so that they can be ended together."""

import os
import select
import signal
from contextlib import suppress
from typing import Protocol

from envfarm.guest import linux

_RLIMIT_LOCKS = 10
# A process in another group that forks without end must not hold up the agent.
_MOST_SWEEPS = 1000
_EXIT_MILLISECONDS = 5000


class Groups(Protocol):
    def create(self, group: int) -> None: ...

    def join(self, group: int) -> None:
        """Called in the new process, before it runs the command."""

    def kill(self, group: int | None) -> None:
        """`None` is every group."""

    def remove(self, group: int) -> bool:
        """False if a process is still in it."""

    def members(self, group: int) -> set[int]: ...

    def freeze(self, group: int, frozen: bool) -> None: ...


class Cgroups:
    def __init__(self, parent: int) -> None:
        self._parent = parent

    def create(self, group: int) -> None:
        os.mkdir(_name(group), dir_fd=self._parent)

    def join(self, group: int) -> None:
        self._control(f"{_name(group)}/cgroup.procs", b"0")

    def kill(self, group: int | None) -> None:
        self._control(f"{'.' if group is None else _name(group)}/cgroup.kill", b"1")

    def remove(self, group: int) -> bool:
        try:
            os.rmdir(_name(group), dir_fd=self._parent)
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return True

    def members(self, group: int) -> set[int]:
        path = f"{_name(group)}/cgroup.procs"
        with open(os.open(path, os.O_RDONLY, dir_fd=self._parent), "rb") as file:
            return set(map(int, file.read().split()))

    def freeze(self, group: int, frozen: bool) -> None:
        self._control(f"{_name(group)}/cgroup.freeze", b"%d" % frozen)

    def _control(self, path: str, value: bytes) -> None:
        descriptor = os.open(path, os.O_WRONLY, dir_fd=self._parent)
        try:
            os.write(descriptor, value)
        finally:
            os.close(descriptor)


class MarkedGroups:
    """Needs no cgroups. A process's group is its limit on file locks, which Linux ignores.

    Children inherit it through fork, exec and setsid, and a sandbox cannot raise it again.
    """

    def __init__(self, proc: int) -> None:
        """`proc` is an open /proc of the agent's own PID namespace."""
        self._proc = proc
        self._unmarked = min(linux.hard_limit(0, _RLIMIT_LOCKS), 1 << 31)

    def create(self, group: int) -> None:
        pass

    def join(self, group: int) -> None:
        linux.set_limit(_RLIMIT_LOCKS, self._unmarked - group)

    def kill(self, group: int | None) -> None:
        """Looks again until no process is new, since one may fork just before it is killed."""
        seen: set[int] = set()
        killed = []
        for _ in range(_MOST_SWEEPS):
            if not (new := self._pids() - seen):
                break
            seen |= new
            for pid in new:
                if self._is_in(group, pid):
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                        killed.append(pid)
        for pid in killed:
            if not _exits_soon(pid):
                break

    def remove(self, group: int) -> bool:
        return not any(self._is_in(group, pid) for pid in self._pids())

    def members(self, group: int) -> set[int]:
        return {pid for pid in self._pids() if self._is_in(group, pid)}

    def freeze(self, group: int, frozen: bool) -> None:
        for pid in self.members(group):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP if frozen else signal.SIGCONT)

    def _pids(self) -> set[int]:
        return {int(name) for name in os.listdir(self._proc) if name.isdigit()}

    def _is_in(self, group: int | None, pid: int) -> bool:
        try:
            mark = self._unmarked - linux.hard_limit(pid, _RLIMIT_LOCKS)
        except ProcessLookupError:
            return False
        return mark > 0 if group is None else mark == group


def _exits_soon(pid: int) -> bool:
    try:
        exited = os.pidfd_open(pid)
    except OSError:
        return True
    try:
        poller = select.poll()
        poller.register(exited, select.POLLIN)
        return bool(poller.poll(_EXIT_MILLISECONDS))
    finally:
        os.close(exited)


def _name(group: int) -> str:
    return f"session-{group}.scope"
