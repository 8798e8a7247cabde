"""Serves one SSH session channel: a shell, a command, SFTP or scp."""

import asyncio
import os
import re
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from inspect import isawaitable
from typing import Any

import asyncssh
from asyncssh import SSHReader, SSHWriter
from asyncssh.scp import run_scp_server
from asyncssh.sftp import run_sftp_server
from asyncssh.stream import SSHServerStreamSession

from envfarm.farm.ssh.files import GuestFiles
from envfarm.farm.ssh.modes import requested_terminal
from envfarm.farm.ssh.session import Session, open_session
from envfarm.farm.ssh.tasks import first_of, running
from envfarm.farm.ssh.visit import Visit
from envfarm.guest.protocol import STREAM_CHUNK_BYTES

Spawn = Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]
"""Starts a task that ends with the connection."""

# What an scp client runs at the far end in its old protocol. The guest may have no scp.
_SCP_SERVER = re.compile(r"scp( -[dprv]+)* -[dprv]*[ft][dprv]* ")
_SFTP_VERSION = 3
_MOST_QUEUED_EVENTS = 64
_CANNOT_START = 255


class SessionChannel(SSHServerStreamSession[bytes]):
    """Signals and size changes have their own queue, so that unread input cannot delay them."""

    _channel: asyncssh.SSHServerChannel[bytes]

    def __init__(self, visit: Visit, spawn: Spawn) -> None:
        super().__init__(None)
        self._visit = visit
        self._spawn = spawn
        self._events: asyncio.Queue[signal.Signals] = asyncio.Queue(_MOST_QUEUED_EVENTS)

    def connection_made(self, chan: Any) -> None:
        super().connection_made(chan)
        self._channel = chan

    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        return subsystem == "sftp"

    def break_received(self, msec: int) -> bool:
        return False

    def signal_received(self, name: str) -> None:
        with suppress(KeyError, asyncio.QueueFull):
            self._events.put_nowait(signal.Signals[f"SIG{name}"])

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        self.signal_received("WINCH")

    def session_started(self) -> None:
        self._spawn(self._serve())

    async def _serve(self) -> None:
        channel, command = self._channel, self._channel.get_command()
        stdin, stdout = SSHReader(self, channel), SSHWriter(self, channel)
        stderr = SSHWriter(self, channel, asyncssh.EXTENDED_DATA_STDERR)
        files = GuestFiles(channel, self._visit)
        try:
            if channel.get_subsystem():
                await run_sftp_server(files, stdin, stdout, _SFTP_VERSION)
            elif command and _SCP_SERVER.match(command):
                if isawaitable(copying := run_scp_server(files, command, stdin, stdout, stderr)):
                    await copying
            else:
                await self._run(command, stdin, stdout, stderr)
        except (OSError, EOFError, asyncssh.Error) as error:
            with suppress(OSError):
                stderr.write(f"envfarm: {brief(error)}\r\n".encode())
        channel.exit(_CANNOT_START)

    async def _run(
        self,
        command: str | None,
        stdin: SSHReader[bytes],
        stdout: SSHWriter[bytes],
        stderr: SSHWriter[bytes],
    ) -> None:
        channel, terminal = self._channel, requested_terminal(self._channel)
        env = {os.fsdecode(k): os.fsdecode(v) for k, v in channel.get_environment_bytes().items()}
        # As with sshd, a background job keeps pipes open, but not a terminal.
        opening = open_session(self._visit, command, terminal, env, ends_at_exit=bool(terminal))
        async with opening as session, running(self._pass_events(session)):
            ends = partial(receive, stdin), partial(send, stdout), partial(send, stderr)
            status = await first_of(session.run(*ends), channel.wait_closed())
        if status is not None:
            channel.exit(status)

    async def _pass_events(self, session: Session) -> None:
        while True:
            if (event := await self._events.get()) == signal.SIGWINCH:
                await session.resize(self._channel.get_terminal_size())
            else:
                await session.signal(event)


def brief(error: BaseException) -> str:
    """Fit for a client's terminal, though a guest may have worded it."""
    return str(error)[:200].encode("unicode_escape").decode()


async def receive(reader: SSHReader[bytes]) -> bytes:
    try:
        return await reader.read(STREAM_CHUNK_BYTES)
    except asyncssh.Error as error:
        raise ConnectionResetError(error.reason) from None


async def send(writer: SSHWriter[bytes], data: bytes) -> None:
    try:
        writer.write(data)
        await writer.drain()
    except asyncssh.Error as error:
        raise BrokenPipeError(error.reason) from None
