"""Starts the task's processes, and knows whether any that a caller started is still alive."""

import fcntl
import itertools
import os
import signal
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from envfarm.guest import users
from envfarm.guest.groups import Groups
from envfarm.guest.loop import READ, Loop
from envfarm.guest.protocol import Reply

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_ENVIRONMENT = {
    "PATH": DEFAULT_PATH,
    "HOME": "/root",
    "USER": "root",
    "LOGNAME": "root",
    "LANG": "C.UTF-8",
    "TERM": "dumb",
    "PAGER": "cat",
}
_BASHES = ("/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash")
_TIOCSCTTY = 0x540E


class Program(NamedTuple):
    argv: str | list[str]
    """A string is run by the shell."""
    cwd: str
    env: dict[str, str]
    ids: users.Ids | None = None
    """None is root."""


class Process(NamedTuple):
    pid: int
    group: int


def shell() -> str:
    """A full path, as the task's PATH may lack a shell, or lead to one in the workspace."""
    return next(filter(os.path.exists, _BASHES), "/bin/sh")


def _execute(argv: str | list[str], env: dict[str, str]) -> None:
    if not isinstance(argv, str):
        os.execvpe(argv[0], argv, env)
    folder, name = os.path.split(path := shell())
    # It starts its messages with this, and a script may run it again as "$0".
    os.execve(path, [name if folder in env["PATH"].split(":") else path, "-c", argv], env)


class Processes:
    def __init__(self, loop: Loop, groups: Groups) -> None:
        self._loop = loop
        self._groups = groups
        self._serial = itertools.count(1)
        self._running: set[Process] = set()
        self._callers_groups: dict[int, bool] = {}
        """Groups that may hold a caller's process, and whether their first has exited."""
        self.frozen: int | None = None
        """A group that does not keep the machine busy."""

    def start(
        self, program: Program, streams: list[int], on_exit: Callable[[int], None]
    ) -> Process:
        """If its input is a terminal, that becomes its controlling one."""
        self._groups.create(group := next(self._serial))
        try:
            if (pid := os.fork()) == 0:
                self._become(program, group, streams)
        except OSError:
            self._groups.remove(group)
            raise
        process, exited = Process(pid, group), os.pidfd_open(pid)
        self._running.add(process)
        self._callers_groups[group] = False
        self._loop.watch(exited, READ, lambda: on_exit(self._reap(process, exited)))
        return process

    def _become(self, program: Program, group: int, streams: list[int]) -> NoReturn:
        try:
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            self._groups.join(group)
            os.setsid()
            if os.isatty(0):
                fcntl.ioctl(0, _TIOCSCTTY, 0)
            # Python ignores these two, and ignored signals survive an exec.
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            if program.ids:
                users.become(program.ids)
            os.chdir(program.cwd)
            _execute(program.argv, _ENVIRONMENT | program.env)
        except Exception as error:
            os.write(2, f"cannot start the command: {error}\n".encode(errors="replace"))
        finally:
            os._exit(127)

    def _reap(self, process: Process, exited: int) -> int:
        self._loop.unwatch(exited)
        os.close(exited)
        self._running.remove(process)
        code = os.waitstatus_to_exitcode(os.waitpid(process.pid, 0)[1])
        if self._groups.remove(process.group):
            self._callers_groups.pop(process.group, None)
        elif process.group in self._callers_groups:
            self._callers_groups[process.group] = True
        return 128 - code if code < 0 else code

    def signal(self, process: Process, number: int) -> None:
        if process in self._running:
            os.kill(process.pid, number)

    def kill(self, process: Process) -> None:
        """Ends a running process, and all that it started."""
        if process in self._running:
            # It may not have joined its group yet.
            os.kill(process.pid, signal.SIGKILL)
            self._groups.kill(process.group)

    def kill_group(self, process: Process) -> None:
        """Like `kill`, and also ends what a process has left behind."""
        if process in self._running:
            self.kill(process)
        elif self.is_alive(process):
            self._groups.kill(process.group)

    def is_alive(self, process: Process) -> bool:
        """Whether it runs, or anything that it started."""
        if process in self._running:
            return True
        if process.group in self._callers_groups and self._groups.remove(process.group):
            del self._callers_groups[process.group]
        return process.group in self._callers_groups

    def kill_all(self) -> Reply:
        self._groups.kill(None)
        return {}, b""

    def adopt(self) -> Reply:
        """What is running now is part of the machine, and no longer keeps it busy."""
        self._callers_groups.clear()
        return {}, b""

    def is_busy(self) -> bool:
        while group := next((g for g in self._callers_groups if g != self.frozen), None):
            if not (self._callers_groups[group] and self._groups.remove(group)):
                return True
            del self._callers_groups[group]
        return False
