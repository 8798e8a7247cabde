"""Programs that a visitor talks to as they run, through pipes or a terminal."""

import errno
import itertools
import os
import signal
from contextlib import ExitStack
from functools import partial
from typing import Any

from envfarm.guest import terminals
from envfarm.guest.caller import Caller, Deferred, Immediate
from envfarm.guest.processes import Process, Processes, Program, shell
from envfarm.guest.protocol import Reply
from envfarm.guest.sockets import Sockets
from envfarm.guest.streams import Streams
from envfarm.guest.transfers import Transfers
from envfarm.guest.users import Ids
from envfarm.guest.visitors import Visitors


class _Session:
    process: Process

    def __init__(self, visitor: int, ends_at_exit: bool) -> None:
        self.visitor = visitor
        self.ends_at_exit = ends_at_exit
        self.streams: list[int] = []
        """Its input, output and errors. A terminal is all three."""
        self.waiter: Caller | None = None
        self.ending: Reply | None = None


class Sessions:
    """Also the way in to a visitor's sockets and files."""

    def __init__(self, processes: Processes, streams: Streams) -> None:
        self._processes = processes
        self._streams = streams
        self._visitors = Visitors(streams)
        self._serial = itertools.count(1)
        self._sessions: dict[int, _Session] = {}
        sockets = Sockets(streams, self._visitors)
        self.immediate: dict[str, Immediate] = {
            "session_start": self._start,
            "session_resize": self._resize,
            "session_signal": self._signal,
            "session_hang_up": self._hang_up,
            "leave": self._leave,
            **sockets.immediate,
            **Transfers(streams, self._visitors).immediate,
        }
        self.deferred: dict[str, Deferred] = {"session_wait": self._wait, **sockets.deferred}

    def forget_callers(self) -> None:
        for session in list(self._sessions):
            self._hang_up(session)

    def _start(
        self,
        visitor: int,
        argv: str | list[str] | None,
        cwd: str,
        env: dict[str, str],
        ids: Ids | None,
        terminal: dict[str, Any] | None,
        ends_at_exit: bool,
    ) -> Reply:
        """With no `argv`, a shell. It is no login shell if /etc/profile would undo a given PATH."""
        if argv is None:
            argv = [shell()] if "PATH" in env else [shell(), "-l"]
        program = Program(argv, cwd if os.path.isdir(cwd) else "/", {"SHELL": shell()} | env, ids)
        session = _Session(visitor, ends_at_exit)
        try:
            self._launch(session, program, terminal)
        except Exception:
            self._close_streams(session)
            raise
        self._sessions[number := next(self._serial)] = session
        return {"session": number, "streams": session.streams}, b""

    def _launch(self, session: _Session, program: Program, terminal: dict[str, Any] | None) -> None:
        with ExitStack() as far_ends:

            def keep(near: int, far: int) -> int:
                far_ends.callback(os.close, far)
                session.streams.append(self._visitors.add(session.visitor, near))
                return far

            if terminal is None:
                ends = [keep(*reversed(os.pipe())), keep(*os.pipe()), keep(*os.pipe())]
            else:
                ends = [keep(*os.openpty())] * 3
                terminals.configure(ends[0], **terminal)
            session.process = self._processes.start(program, ends, partial(self._on_exit, session))

    def _on_exit(self, session: _Session, exit_code: int) -> None:
        """The last output goes with the status, if what it left running is not waited for."""
        output, errors = b"", b""
        if session.ends_at_exit and len(session.streams) == 1:
            output = self._streams.finish(session.streams[0])
        elif session.ends_at_exit:
            output, errors = map(self._streams.finish, session.streams[1:])
        session.ending = {"exit_code": exit_code, "split": len(output)}, output + errors
        if session.waiter:
            session.waiter.answer(*session.ending)

    def _wait(self, caller: Caller, session: int) -> None:
        if ending := self._sessions[session].ending:
            caller.answer(*ending)
        else:
            self._sessions[session].waiter = caller

    def _resize(self, stream: int, size: tuple[int, int]) -> Reply:
        terminals.resize(self._streams.descriptor(stream), *size)
        return {}, b""

    def _signal(self, session: int, number: int) -> Reply:
        if not (found := self._sessions[session]).ending:
            try:
                os.killpg(found.process.pid, number)
            except ProcessLookupError:
                # It has not made its process group yet.
                self._processes.signal(found.process, number)
        return {}, b""

    def _hang_up(self, session: int) -> Reply:
        self._signal(session, signal.SIGHUP)
        self._signal(session, signal.SIGCONT)
        self._close_streams(found := self._sessions.pop(session))
        if found.waiter:
            found.waiter.fail(OSError(errno.EPIPE, "The session was hung up"))
        return {}, b""

    def _leave(self, visitor: int) -> Reply:
        for number in [n for n, session in self._sessions.items() if session.visitor == visitor]:
            self._hang_up(number)
        self._visitors.leave(visitor)
        return {}, b""

    def _close_streams(self, session: _Session) -> None:
        for stream in session.streams:
            self._streams.close(stream)
