"""An SSH server on the host, for one VM."""

import os
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Any

import asyncssh

from envfarm.errors import FarmError, InputError
from envfarm.farm.ssh.access import Access, write_access
from envfarm.farm.ssh.connection import Connection, Connections
from envfarm.farm.ssh.settings import Settings
from envfarm.scratch import Scratch

if TYPE_CHECKING:
    from envfarm.farm.vm import VM

# Left to its defaults, asyncssh reads ~/.ssh, looks up the host's name and serves agent sockets.
_OPTIONS: dict[str, Any] = {
    "config": None,
    "x509_trusted_certs": None,
    "gss_host": None,
    "rdns_lookup": False,
    "password_auth": False,
    "kbdint_auth": False,
    "host_based_auth": False,
    "agent_forwarding": False,
    "x11_forwarding": False,
    "line_editor": False,
    "encoding": None,
    "login_timeout": 60,
}


@asynccontextmanager
async def serve(vm: "VM", settings: Settings) -> AsyncIterator[Access]:
    host_key, key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
    allowed = settings.keys or asyncssh.import_authorized_keys(key.export_public_key().decode())
    connections = Connections()
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(_bind(settings))
        try:
            stack.callback((scratch := Scratch()).remove)
            secret = None if settings.keys else key.export_private_key()
            place = _reachable_host(settings), listener.getsockname()[1]
            access = write_access(scratch.path, *place, host_key.export_public_key(), secret)
        except OSError as error:
            raise FarmError(f"cannot write the SSH client's files: {error}") from error
        acceptor = await asyncssh.listen(
            sock=listener,
            server_factory=lambda: Connection(vm, connections),
            server_host_keys=[host_key],
            authorized_client_keys=allowed,
            **_OPTIONS,
        )
        stack.push_async_callback(connections.close)
        stack.callback(acceptor.close)
        yield access


def _bind(settings: Settings) -> socket.socket:
    family = socket.AF_INET if settings.address.version == 4 else socket.AF_INET6
    try:
        return socket.create_server((str(settings.address), settings.port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno or 0).lower()
        raise InputError(
            f"cannot listen on {settings.address} port {settings.port}: {cause}"
        ) from None


def _reachable_host(settings: Settings) -> str:
    if settings.address.is_unspecified:
        return "127.0.0.1" if settings.address.version == 4 else "::1"
    return str(settings.address)
