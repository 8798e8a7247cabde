"""One bwrap process, and the agent in it. The agent is PID 1 there, so all else ends with it."""

import asyncio
import os
import signal
import socket
import struct
from contextlib import suppress
from pathlib import Path

from envfarm.errors import FarmError
from envfarm.farm.backends.child import Child
from envfarm.farm.backends.process_files import bubblewrap
from envfarm.farm.backends.process_table import ProcessTable
from envfarm.farm.backends.syscalls import pidfd_open, pidfd_send_signal
from envfarm.farm.runtime import Runtime
from envfarm.farm.usage import private_mib
from envfarm.guest import sandbox, task_root

_START_SECONDS = 120
_OPTIONS = (
    *("--unshare-net", "--unshare-ipc", "--unshare-uts"),
    *("--uid", "0", "--gid", "0", "--cap-add", "ALL", "--clearenv", "--chdir", "/"),
    *("--proc", "/proc", "--ro-bind-try", sandbox.TOPOLOGY, sandbox.TOPOLOGY),
    # The whole folder, since a mount inside it would go when the agent leaves this root.
    *("--dev-bind-try", "/dev/net", "/dev/net"),
    *(part for name in task_root.DEVICES for part in ("--dev-bind", *[f"/dev/{name}"] * 2)),
)
_MAIN = "from envfarm.guest.sandbox import main; main()"
_CREDENTIALS = struct.Struct("iII")

_table = ProcessTable()


class Sandbox:
    def __init__(self, runtime: Runtime, image: Path, folder: Path) -> None:
        self._agent_pid = 0
        self._agent: int | None = None
        self._namespace = ""
        self.connection, theirs = socket.socketpair()
        with theirs:
            try:
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
                argv = _command(runtime, image, folder, theirs.fileno())
                self.child = Child("the sandbox", argv, folder, [theirs.fileno()])
            except BaseException:
                self.connection.close()
                raise

    async def await_agent(self) -> None:
        """Its greeting carries its process id, as the host numbers it."""
        if await _readable(self.connection.fileno(), _START_SECONDS):
            greeting, notes, _, _ = self.connection.recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))
            if greeting:
                self._agent_pid = _CREDENTIALS.unpack(notes[0][2])[0]
                self._agent = pidfd_open(self._agent_pid)
                self._namespace = os.readlink(f"/proc/{self._agent_pid}/ns/pid_for_children")
                return
        raise FarmError(await self.child.describe_failure())

    def pids(self) -> list[int]:
        return [self.child.pid, self._agent_pid, *_table.members(self._namespace)]

    def is_alive(self) -> bool:
        """An agent that is ending has given up its memory before its channel closes."""
        return not self.child.exited.done() and private_mib(self._agent_pid) > 0

    async def end(self) -> None:
        """Returns once no process is left that could write to the folder."""
        self.connection.close()
        if self._agent is not None:
            await _kill(self._agent)
        elif not self.child.exited.done():
            with suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)
        # Left alone, bwrap reaps the agent, which a host's PID 1 might never do.
        await asyncio.wait([self.child.exited], timeout=1)
        await self.child.end()


def _command(runtime: Runtime, image: Path, folder: Path, port: int) -> list[str]:
    programs = [path for path in runtime.root.iterdir() if path.name.startswith(("usr", "lib"))]
    return bubblewrap(
        *_OPTIONS,
        *(part for path in programs for part in ("--ro-bind", str(path), f"/{path.name}")),
        *("--ro-bind", image, sandbox.IMAGE, "--bind", folder, sandbox.DISK),
        *(runtime.python, "-SPc", _MAIN, str(port)),
    )


async def _kill(pidfd: int) -> None:
    try:
        with suppress(ProcessLookupError):
            pidfd_send_signal(pidfd, signal.SIGKILL)
        await _readable(pidfd, None)
    finally:
        os.close(pidfd)


async def _readable(descriptor: int, seconds: float | None) -> bool:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(ready.wait(), seconds)
        return ready.is_set()
    finally:
        loop.remove_reader(descriptor)
