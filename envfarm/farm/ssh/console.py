"""Joins this process's own terminal, or its pipes, to a program in a guest."""

import asyncio
import os
import select
import signal
import sys
import termios
import tty
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import TextIO

from envfarm.errors import FarmError
from envfarm.farm.link import Link
from envfarm.farm.ssh.session import Session, Terminal, open_session
from envfarm.farm.ssh.tasks import first_of
from envfarm.farm.ssh.visit import Visit
from envfarm.guest.protocol import STREAM_CHUNK_BYTES


async def attach(link: Link, command: str | Sequence[str] | None) -> int:
    """Runs a command, or a login shell, and returns its exit status."""
    is_terminal = all(file and file.isatty() for file in (sys.stdin, sys.stdout))
    visit, stdout, stderr = Visit(link), _Output(sys.stdout), _Output(sys.stderr)
    with _raw_terminal() if is_terminal else nullcontext() as terminal:
        opening = open_session(visit, command, terminal, {}, ends_at_exit=True)
        async with visit.staying(), opening as session:
            run = session.run(_read, stdout.write, stderr.write)
            resizing = [_pass_sizes(session)] if terminal else []
            status = await first_of(run, link.watch(), *resizing)
    stdout.check()
    stderr.check()
    assert status is not None
    return status


@contextmanager
def _raw_terminal() -> Iterator[Terminal]:
    """Every key goes to the guest, whose own terminal gives it its meaning."""
    saved = termios.tcgetattr(sys.stdin)
    erase = (termios.VERASE, ord(saved[tty.CC][termios.VERASE]))
    terminal = Terminal(os.environ.get("TERM", "xterm"), _size(), characters=[erase])
    try:
        tty.setraw(sys.stdin, termios.TCSANOW)
        yield terminal
    finally:
        # The terminal may have been closed.
        with suppress(termios.error):
            termios.tcsetattr(sys.stdin, termios.TCSANOW, saved)


def _size() -> Sequence[int]:
    try:
        return os.get_terminal_size(sys.stdout.fileno())
    except OSError:
        return 0, 0


async def _pass_sizes(session: Session) -> None:
    loop, changed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGWINCH, changed.set)
    try:
        while True:
            await session.resize(_size())
            await changed.wait()
            changed.clear()
    finally:
        loop.remove_signal_handler(signal.SIGWINCH)


async def _read() -> bytes:
    if sys.stdin is None:
        return b""
    loop = asyncio.get_running_loop()
    await _until_ready(sys.stdin.fileno(), loop.add_reader, loop.remove_reader)
    return os.read(sys.stdin.fileno(), STREAM_CHUNK_BYTES)


class _Output:
    def __init__(self, file: TextIO | None) -> None:
        self._file = file
        self._failure: OSError | None = None

    async def write(self, data: bytes) -> None:
        try:
            await _write(self._file, data)
        except OSError as error:
            self._failure = error
            raise

    def check(self) -> None:
        """A reader that has had enough is no failure, but a full disk is."""
        if self._failure and not isinstance(self._failure, BrokenPipeError):
            raise FarmError(f"cannot write the command's output: {self._failure.strerror}")


async def _write(file: TextIO | None, data: bytes) -> None:
    loop, rest = asyncio.get_running_loop(), memoryview(data)
    while rest and file:
        await _until_ready(file.fileno(), loop.add_writer, loop.remove_writer)
        # A pipe that is ready takes this much without blocking.
        with suppress(BlockingIOError):
            rest = rest[os.write(file.fileno(), rest[: select.PIPE_BUF]) :]


async def _until_ready(
    descriptor: int,
    watch: Callable[[int, Callable[[], None]], None],
    unwatch: Callable[[int], bool],
) -> None:
    """The descriptor stays blocking, since the shell that started this process shares it."""
    ready = asyncio.Event()
    try:
        watch(descriptor, ready.set)
    except PermissionError:
        # A regular file cannot be watched, and is always ready.
        return
    try:
        await ready.wait()
    finally:
        unwatch(descriptor)
