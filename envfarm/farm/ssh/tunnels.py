"""Port forwarding. Names are looked up, and connections made and accepted, inside the guest."""

import asyncio
import errno
import os
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from typing import TYPE_CHECKING, Annotated

import asyncssh
from asyncssh import SSHReader, SSHWriter
from asyncssh.stream import SSHTCPStreamSession
from pydantic import Field

from envfarm.farm.line import parse
from envfarm.farm.ssh.channels import Spawn, receive, send
from envfarm.farm.ssh.tasks import first_of, running
from envfarm.farm.ssh.visit import Opened, Visit, copy
from envfarm.farm.streams import Stream

if TYPE_CHECKING:
    from envfarm.farm.vm import VM

_WELL_KNOWN = {"localhost": ["127.0.0.1", "::1"], "": ["0.0.0.0"], "*": ["0.0.0.0"]}
_LOOKUP_SECONDS = 30
_LOOKUP_BYTES = 4096
# The guest decides how many connections arrive, and each holds buffers on the host.
_MOST_ACCEPTED = 64

_Port = Annotated[int, Field(ge=0, le=0xFFFF)]


class _Listening(Opened):
    port: _Port


class _Accepted(_Listening):
    address: str = Field(pattern=r"^[0-9a-f.:]{1,45}$")


class _Listener(asyncssh.SSHListener):
    def __init__(self, port: int) -> None:
        super().__init__()
        self._port = port
        self.closed = asyncio.Event()

    def get_port(self) -> int:
        return self._port

    def close(self) -> None:
        self.closed.set()


class Tunnels:
    def __init__(
        self, vm: "VM", visit: Visit, connection: asyncssh.SSHServerConnection, spawn: Spawn
    ) -> None:
        self._vm = vm
        self._visit = visit
        self._connection = connection
        self._spawn = spawn
        self._room = asyncio.Semaphore(_MOST_ACCEPTED)

    async def connect(self, host: str, port: int) -> asyncssh.SSHTCPSession[bytes]:
        """For `ssh -L`, `-D` and `-W`."""
        reason = "The guest does not know that name"
        for address in await self._addresses(host):
            try:
                stream = await self._dial(address, port)
            except OSError as error:
                reason = os.strerror(error.errno or errno.EIO)
            else:
                return SSHTCPStreamSession(partial(self._start_relay, stream))
        raise asyncssh.ChannelOpenError(asyncssh.OPEN_CONNECT_FAILED, reason)

    async def listen(self, host: str, port: int) -> asyncssh.SSHListener | bool:
        """For `ssh -R`."""
        for address in (await self._addresses(host))[:1]:
            with suppress(OSError):
                header, _ = await self._visit.link.call(
                    "tcp_listen", visitor=self._visit.number, address=address, port=port
                )
                listening = parse(_Listening, header)
                listener = _Listener(port or listening.port)
                stream = Stream(self._visit.link, listening.stream)
                self._spawn(_close_with(listener, stream))
                self._spawn(self._accept_all(stream, host, listener.get_port()))
                return listener
        return False

    async def _addresses(self, host: str) -> list[str]:
        if known := _WELL_KNOWN.get(host.lower()) or _numeric([host]):
            return known
        if not (host.isprintable() and len(host) <= 255):
            return []
        found = await self._vm.exec(
            ["getent", "ahosts", "--", host],
            cwd="/",
            timeout=_LOOKUP_SECONDS,
            max_output=_LOOKUP_BYTES,
        )
        return _numeric(found.stdout[:_LOOKUP_BYTES].decode("latin-1").split())

    async def _dial(self, address: str, port: int) -> Stream:
        link = self._visit.link
        header, _ = await link.call("tcp_open", visitor=self._visit.number, address=address)
        stream = Stream(link, parse(Opened, header).stream)
        try:
            await link.poll("tcp_connect", stream=stream.number, address=address, port=port)
        except OSError:
            await stream.close()
            raise
        return stream

    def _start_relay(
        self, stream: Stream, reader: SSHReader[bytes], writer: SSHWriter[bytes]
    ) -> None:
        self._spawn(_relay(stream, reader, writer))

    async def _accept_all(self, listener: Stream, host: str, port: int) -> None:
        while True:
            try:
                header, _ = await self._visit.link.poll(
                    "tcp_accept", visitor=self._visit.number, stream=listener.number
                )
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ECONNABORTED):
                    continue
                return
            await self._room.acquire()
            self._spawn(self._pass_on(parse(_Accepted, header), host, port))

    async def _pass_on(self, accepted: _Accepted, host: str, port: int) -> None:
        stream = Stream(self._visit.link, accepted.stream)
        try:
            ends = await self._connection.open_connection(
                host, port, accepted.address, accepted.port
            )
            await _relay(stream, *ends)
        except asyncssh.Error:
            await stream.close()
        finally:
            self._room.release()


async def _close_with(listener: _Listener, stream: Stream) -> None:
    await listener.closed.wait()
    await stream.close()


async def _relay(stream: Stream, reader: SSHReader[bytes], writer: SSHWriter[bytes]) -> None:
    """Each direction ends by itself, so that a half-closed connection still answers."""

    async def pass_out() -> None:
        try:
            await copy(stream.read, partial(send, writer))
            writer.write_eof()
        except OSError:
            writer.close()

    async with running(pass_out()) as (passing_out,):
        with suppress(OSError):
            await copy(partial(receive, reader), stream.write)
            await stream.write_eof()
        await first_of(passing_out, writer.wait_closed())
    writer.close()
    await stream.close()


def _numeric(words: list[str]) -> list[str]:
    addresses = []
    for word in dict.fromkeys(words):
        with suppress(ValueError):
            addresses.append(str(ip_address(word)))
    return addresses
