"""One SSH connection. What is not served here is refused: Unix sockets, tun and other logins."""

import asyncio
import logging
from collections.abc import Awaitable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

import asyncssh

from envfarm.errors import FarmError, GuestError
from envfarm.farm.ssh.channels import SessionChannel, brief
from envfarm.farm.ssh.tasks import cancel_all, first_of
from envfarm.farm.ssh.tunnels import Tunnels
from envfarm.farm.ssh.visit import Visit

if TYPE_CHECKING:
    from envfarm.farm.vm import VM

_log = logging.getLogger(__name__)

T = TypeVar("T")


class Connections:
    """All of a gateway's, whether they have logged in or not."""

    def __init__(self) -> None:
        self._is_open = True
        self._serving: dict[asyncio.Task[None], asyncssh.SSHServerConnection] = {}

    def add(self, ssh: asyncssh.SSHServerConnection, serve: Coroutine[Any, Any, None]) -> None:
        self._serving[task := asyncio.create_task(serve)] = ssh
        task.add_done_callback(self._serving.pop)
        if not self._is_open:
            ssh.abort()

    async def close(self) -> None:
        self._is_open = False
        for ssh in self._serving.values():
            _disconnect(ssh, "the gateway has closed")
        await asyncio.gather(*self._serving)


class Connection(asyncssh.SSHServer):
    _ssh: asyncssh.SSHServerConnection
    _tunnels: Tunnels

    def __init__(self, vm: "VM", connections: Connections) -> None:
        self._vm = vm
        self._connections = connections
        self._visit = Visit(vm.link)
        self._logged_in = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._ssh, self._tunnels = conn, Tunnels(self._vm, self._visit, conn, self._spawn)
        self._connections.add(conn, self._serve())

    def auth_completed(self) -> None:
        self._logged_in.set()

    def session_requested(self) -> SessionChannel:
        return SessionChannel(self._visit, self._spawn)

    def connection_requested(
        self, dest_host: str, dest_port: int, orig_host: str, orig_port: int
    ) -> Any:
        return self._spawn(self._tunnels.connect(dest_host, dest_port))

    def server_requested(
        self, listen_host: str, listen_port: int
    ) -> Awaitable[asyncssh.SSHListener | bool]:
        return self._spawn(self._tunnels.listen(listen_host, listen_port))

    async def _serve(self) -> None:
        """A stranger does not so much as wake the VM."""
        try:
            await first_of(self._logged_in.wait(), self._ssh.wait_closed())
            if self._logged_in.is_set():
                await self._stay()
        except (FarmError, GuestError) as error:
            _disconnect(self._ssh, brief(error))
        await self._ssh.wait_closed()
        await cancel_all(self._tasks)

    async def _stay(self) -> None:
        async with self._visit.staying():
            try:
                await first_of(self._vm.link.watch(), self._ssh.wait_closed())
            finally:
                await cancel_all(self._tasks)

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_done)
        if self._ssh.is_closed():
            task.cancel()
        return task

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, asyncssh.ChannelOpenError):
            if not isinstance(error, FarmError | GuestError):
                _log.error("an SSH connection failed", exc_info=error)
            _disconnect(self._ssh, brief(error))


def _disconnect(ssh: asyncssh.SSHServerConnection, reason: str) -> None:
    """`ssh.disconnect` closes the channels first, and OpenSSH then leaves before it is told why."""

    async def fail() -> None:
        raise asyncssh.DisconnectError(asyncssh.DISC_BY_APPLICATION, reason)

    if not ssh.is_closed():
        ssh.create_task(fail())
