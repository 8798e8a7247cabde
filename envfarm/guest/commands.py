"""Runs commands, each in its own cgroup, so that a timeout ends all that it started."""

import fcntl
import itertools
import os
import select
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from envfarm.guest.protocol import Reply

_ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
    "USER": "root",
    "LANG": "C.UTF-8",
    "TERM": "dumb",
    "PAGER": "cat",
}


class Capture:
    """Keeps the start and the end of a stream, `limit` bytes in all."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._kept = bytearray()
        self.dropped = 0

    def add(self, data: bytes) -> None:
        self._kept += data
        if (excess := len(self._kept) - self._limit) > 0:
            del self._kept[self._limit // 2 : self._limit // 2 + excess]
            self.dropped += excess

    def finish(self) -> bytes:
        """The kept bytes, with a note where some were cut. Later output is thrown away."""
        if self.dropped:
            middle = self._limit // 2
            self._kept[middle:middle] = b"\n[... %d bytes cut ...]\n" % self.dropped
        kept, self._kept, self._limit = bytes(self._kept), bytearray(), 0
        return kept


class _Command:
    def __init__(self, call_id: int, cgroup: str) -> None:
        self.call_id: int | None = call_id
        self.cgroup = cgroup
        self.stdin = os.memfd_create("stdin")
        self.pid = 0
        self.pipes: dict[int, Capture] = {}


class Commands:
    def __init__(
        self, task_cgroup: int, poller: "select.epoll", send: Callable[[int, Reply], None]
    ) -> None:
        self._task_cgroup = task_cgroup
        self._poller = poller
        self._send = send
        self._serial = itertools.count()
        self._running: dict[int, _Command] = {}
        self._pipes: dict[int, Capture] = {}
        self._standing_by: _Command | None = None

    def start(
        self,
        call_id: int,
        argv: str | list[str],
        cwd: str,
        env: dict[str, str],
        max_output: int,
        standby: bool = False,
        data: bytes = b"",
    ) -> None:
        command = _Command(call_id, cgroup=str(next(self._serial)))
        os.mkdir(command.cgroup, dir_fd=self._task_cgroup)
        os.pwrite(command.stdin, data, 0)
        outputs = [self._open_pipe(command, max_output) for _ in range(2)]
        try:
            if (pid := os.fork()) == 0:
                self._become(argv, cwd, env, command.cgroup, [command.stdin, *outputs])
        finally:
            for output in outputs:
                os.close(output)
        command.pid, exited = pid, os.pidfd_open(pid)
        self._poller.register(exited, select.EPOLLIN)
        self._running[exited] = command
        if standby:
            self._await_standby(call_id, command)

    def _open_pipe(self, command: _Command, max_output: int) -> int:
        pipe, write_end = os.pipe()
        os.set_blocking(pipe, False)
        self._poller.register(pipe, select.EPOLLIN)
        self._pipes[pipe] = command.pipes[pipe] = Capture(max_output)
        return write_end

    def _become(
        self, argv: str | list[str], cwd: str, env: dict[str, str], cgroup: str, streams: list[int]
    ) -> NoReturn:
        try:
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            self._control(f"{cgroup}/cgroup.procs", b"0")
            os.setsid()
            # Python ignores these two, and ignored signals survive an exec.
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            os.chdir(cwd)
            if isinstance(argv, str):
                argv = ["bash" if os.path.exists("/bin/bash") else "sh", "-c", argv]
            os.execvpe(argv[0], argv, _ENVIRONMENT | env)
        except Exception as error:
            os.write(2, f"cannot start the command: {error}\n".encode(errors="replace"))
        finally:
            os._exit(127)

    def _await_standby(self, call_id: int, command: _Command) -> None:
        """Answers once the command has stopped itself. If it exits, that is reported as usual."""
        event = os.waitid(os.P_PID, command.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if event and event.si_code == os.CLD_STOPPED:
            self._standing_by, command.call_id = command, None
            self._send(call_id, ({"standing_by": True}, b""))

    def resume(self, call_id: int, data: bytes = b"") -> None:
        command, self._standing_by = self._standing_by, None
        if command is None or command not in self._running.values():
            raise ValueError("no program is standing by")
        os.pwrite(command.stdin, data, 0)
        command.call_id = call_id
        os.kill(command.pid, signal.SIGCONT)

    def on_ready(self, descriptor: int) -> None:
        if descriptor in self._pipes:
            self._drain(descriptor)
        else:
            self._finish(self._running.pop(descriptor))
            self._close(descriptor)

    def _drain(self, pipe: int) -> None:
        with suppress(BlockingIOError):
            if data := os.read(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)):
                self._pipes[pipe].add(data)
            else:
                del self._pipes[pipe]
                self._close(pipe)

    def _finish(self, command: _Command) -> None:
        """A command is done when it exits. What it left running keeps its pipes, unheard."""
        code = os.waitstatus_to_exitcode(os.waitpid(command.pid, 0)[1])
        os.close(command.stdin)
        for pipe, capture in command.pipes.items():
            if self._pipes.get(pipe) is capture:
                self._drain(pipe)
        with suppress(OSError):
            os.rmdir(command.cgroup, dir_fd=self._task_cgroup)
        cut = any(capture.dropped for capture in command.pipes.values())
        stdout, stderr = (capture.finish() for capture in command.pipes.values())
        header = {"exit_code": 128 - code if code < 0 else code, "split": len(stdout), "cut": cut}
        if command.call_id is not None:
            self._send(command.call_id, (header, stdout + stderr))

    def kill(self, target: int) -> Reply:
        for command in self._running.values():
            if command.call_id == target:
                # It may not have joined its cgroup yet.
                os.kill(command.pid, signal.SIGKILL)
                self._control(f"{command.cgroup}/cgroup.kill", b"1")
        return {}, b""

    def kill_all(self) -> Reply:
        self._control("cgroup.kill", b"1")
        return {}, b""

    def forget_callers(self) -> None:
        """In a clone, commands go on, but their replies belong to the parent's host."""
        for command in self._running.values():
            command.call_id = None

    def _control(self, path: str, value: bytes) -> None:
        descriptor = os.open(path, os.O_WRONLY, dir_fd=self._task_cgroup)
        try:
            os.write(descriptor, value)
        finally:
            os.close(descriptor)

    def _close(self, descriptor: int) -> None:
        self._poller.unregister(descriptor)
        os.close(descriptor)
