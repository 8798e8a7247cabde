"""Runs commands to their end, and keeps a bounded part of their output."""

import fcntl
import os
import signal
from contextlib import suppress
from functools import partial

from envfarm.guest.caller import Caller
from envfarm.guest.files import open_regular
from envfarm.guest.loop import READ, Loop
from envfarm.guest.parcels import Parcels
from envfarm.guest.processes import Process, Processes, Program
from envfarm.guest.protocol import Reply
from envfarm.guest.users import Ids


class Capture:
    """Keeps the start and the end of a stream, `limit` bytes in all."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        # Apart, since only the front of a bytearray can be cut without moving the rest.
        self._start, self._end = bytearray(), bytearray()
        self.dropped = 0

    def add(self, data: bytes) -> None:
        room = self._limit // 2 - len(self._start)
        self._start += data[:room]
        self._end += data[room:]
        if (excess := len(self._start) + len(self._end) - self._limit) > 0:
            del self._end[:excess]
            self.dropped += excess

    def finish(self) -> bytes:
        """The kept bytes, with a note where some were cut. Later output is thrown away."""
        note = b"\n[... %d bytes cut ...]\n" % self.dropped if self.dropped else b""
        kept = b"".join((self._start, note, self._end))
        self._start, self._end, self._limit = bytearray(), bytearray(), 0
        return kept


class _Command:
    process: Process

    def __init__(self, caller: Caller, stdin: int, parcel: int | None) -> None:
        self.caller: Caller | None = caller
        self.stdin = stdin
        self.parcel = parcel
        self.pipes: dict[int, Capture] = {}


class Commands:
    def __init__(self, loop: Loop, processes: Processes, parcels: Parcels) -> None:
        self._loop = loop
        self._processes = processes
        self._parcels = parcels
        self._running: set[_Command] = set()
        self._pipes: dict[int, Capture] = {}
        self._standing_by: _Command | None = None
        self._services: dict[str, int | None] = {}

    def start(
        self,
        caller: Caller,
        argv: str | list[str],
        cwd: str,
        env: dict[str, str],
        max_output: int,
        ids: Ids | None = None,
        standby: bool = False,
        parcel: int | None = None,
        data: bytes = b"",
    ) -> None:
        program = Program(argv, cwd, env, ids)
        command = _Command(caller, self._parcels.open(parcel), parcel)
        os.pwrite(command.stdin, data, 0)
        outputs = [self._open_pipe(command, max_output) for _ in range(2)]
        try:
            command.process = self._processes.start(
                program, [command.stdin, *outputs], partial(self._finish, command)
            )
        finally:
            for output in outputs:
                os.close(output)
        self._running.add(command)
        if standby:
            self._await_standby(caller, command)

    def _open_pipe(self, command: _Command, max_output: int) -> int:
        pipe, write_end = os.pipe()
        os.set_blocking(pipe, False)
        self._loop.watch(pipe, READ, partial(self._drain, pipe))
        self._pipes[pipe] = command.pipes[pipe] = Capture(max_output)
        return write_end

    def _await_standby(self, caller: Caller, command: _Command) -> None:
        """Answers once the command has stopped itself. If it exits, that is reported as usual."""
        event = os.waitid(os.P_PID, command.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if event and event.si_code == os.CLD_STOPPED:
            self._standing_by, command.caller = command, None
            caller.answer({"standing_by": True})

    def resume(self, caller: Caller, data: bytes = b"") -> None:
        command, self._standing_by = self._standing_by, None
        if command is None or command not in self._running:
            raise ValueError("no program is standing by")
        os.pwrite(command.stdin, data, 0)
        command.caller = caller
        self._processes.signal(command.process, signal.SIGCONT)

    def start_service(self, name: str, argv: str, cwd: str, env: dict[str, str], log: str) -> Reply:
        os.makedirs(os.path.dirname(log), exist_ok=True)
        with open(os.devnull, "rb") as nothing, open(log, "ab", opener=open_regular) as output:
            streams = [nothing.fileno(), output.fileno(), output.fileno()]
            on_exit = partial(self._services.__setitem__, name)
            self._processes.start(Program(argv, cwd, env), streams, on_exit)
        self._services[name] = None
        return {}, b""

    def service_status(self, name: str) -> Reply:
        return {"exit_code": self._services[name]}, b""

    def _drain(self, pipe: int) -> None:
        with suppress(BlockingIOError):
            if data := os.read(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)):
                self._pipes[pipe].add(data)
            else:
                del self._pipes[pipe]
                self._loop.unwatch(pipe)
                os.close(pipe)

    def _finish(self, command: _Command, exit_code: int) -> None:
        """A command is done when it exits. What it left running keeps its pipes, unheard."""
        self._running.remove(command)
        os.close(command.stdin)
        for pipe, capture in command.pipes.items():
            if self._pipes.get(pipe) is capture:
                self._drain(pipe)
        cut = any(capture.dropped for capture in command.pipes.values())
        stdout, stderr = command.pipes.values()
        split = len(output := bytearray(stdout.finish()))
        output += stderr.finish()
        if command.caller:
            header = {"exit_code": exit_code, "split": split, "size": len(output), "cut": cut}
            command.caller.answer(header, self._parcels.pack(command.parcel, output))

    def kill(self, target: int) -> Reply:
        for command in self._running:
            if command.caller and command.caller.id == target:
                self._processes.kill(command.process)
        return {}, b""

    def forget_callers(self) -> None:
        for command in self._running:
            command.caller = None
