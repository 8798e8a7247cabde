"""One Firecracker process: its API, its vsock, and whose fault it is when it fails."""

import asyncio
import re
import socket
import struct
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from envfarm.errors import FarmError, GuestError
from envfarm.farm.backends import firecracker_api
from envfarm.farm.backends.firecracker_jail import API, Jail
from envfarm.guest.protocol import HELLO, VSOCK_PORT

VSOCK = "vsock.sock"
API_SECONDS = 60.0
START_SECONDS = 180.0

_FIRST_GREETING_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 0.1
_CREDENTIALS = struct.Struct("iII")
# A guest can pick an instruction that KVM cannot run, or overrun a queue. Firecracker then exits.
_GUEST_MADE_EXIT = re.compile(r"KVM_EXIT_INTERNAL_ERROR|failed to emulate|available virtio desc")

T = TypeVar("T")


class FirecrackerProcess:
    def __init__(self, jail: Jail, config: Mapping[str, object] | None) -> None:
        self.jail = jail
        self.child = jail.start(config)
        self.pid = self.child.pid
        """After `open`, the VMM itself and not what holds its jail."""
        self._agent: socket.socket | None = None

    async def open(self) -> None:
        async def find_pid() -> int:
            with self.jail.connect(API) as api:
                peer = api.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            return int(_CREDENTIALS.unpack(peer)[0])

        self.pid = await self._retry(find_pid, "Firecracker's API")
        with suppress(OSError):
            Path(f"/proc/{self.pid}/oom_score_adj").write_text("1000")

    async def call(self, method: str, path: str, seconds: float = 0, **body: object) -> None:
        """`seconds` is time to allow beyond the usual."""
        try:
            connection = self.jail.connect(API)
        except OSError as error:
            raise FarmError(f"Firecracker did not answer {method} {path}: {error}") from None
        with connection:
            await firecracker_api.request(connection, method, path, body, API_SECONDS + seconds)

    async def connect(self) -> socket.socket:
        """The agent waits for its last connection to end, which a failed save may not have done."""
        if self._agent:
            with suppress(OSError):
                self._agent.shutdown(socket.SHUT_RDWR)
        seconds = _FIRST_GREETING_SECONDS

        async def attempt() -> socket.socket:
            nonlocal seconds
            connection = self.jail.connect(VSOCK)
            try:
                # A snapshot's reset can swallow a greeting without a word.
                async with asyncio.timeout(seconds):
                    await _greet(connection)
            except BaseException as error:
                connection.close()
                seconds *= 2 if isinstance(error, TimeoutError) else 1
                raise
            return connection

        self._agent = await self._retry(attempt, "the guest's agent")
        return self._agent

    async def _retry(self, attempt: Callable[[], Awaitable[T]], what: str) -> T:
        pause = 0.001
        with suppress(TimeoutError):
            async with asyncio.timeout(START_SECONDS):
                while not self.child.exited.done():
                    with suppress(OSError):
                        return await attempt()
                    await asyncio.sleep(pause := min(pause * 1.2, _LONGEST_PAUSE_SECONDS))
                raise FarmError(await self.child.describe_failure())
        raise FarmError(f"{what} did not answer in {START_SECONDS:g} s{self.child.last_words()}")

    async def blame(self, symptom: str) -> GuestError | FarmError:
        """Firecracker exits with 0 when its guest reboots or panics, and at no other time."""
        with suppress(FarmError):
            await self.call("GET", "/")
            return GuestError(f"the machine {symptom}")
        # Its sockets close a while before it has exited.
        await asyncio.wait([exited := self.child.exited], timeout=API_SECONDS)
        if exited.done() and (exited.result() == 0 or _GUEST_MADE_EXIT.search(self.child.output())):
            return GuestError(f"the machine shut down or crashed{self.child.last_words()}")
        return FarmError(f"the VM was lost: {await self.child.describe_failure()}")


async def _greet(connection: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    await loop.sock_sendall(connection, b"CONNECT %d\n" % VSOCK_PORT)
    if not re.fullmatch(rb"OK \d+\n", await loop.sock_recv(connection, 32)):
        raise ConnectionRefusedError
    await loop.sock_sendall(connection, HELLO)
    if await loop.sock_recv(connection, 1) != HELLO:
        raise ConnectionResetError
