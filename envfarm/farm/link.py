"""The host's side of one agent. A call wakes its VM, takes a CPU slot and has a deadline."""

import asyncio
import errno
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any

from envfarm.errors import FarmError
from envfarm.farm import host
from envfarm.farm.backends.protocol import Machine
from envfarm.farm.channel import Pending
from envfarm.farm.context import Context
from envfarm.farm.residence import Residence
from envfarm.farm.stopwatch import waiting_on_farm
from envfarm.guest.protocol import Header, Reply

_WATCH_SECONDS = 5


class Link:
    """A call raises `OSError` if it failed inside a healthy guest."""

    def __init__(self, residence: Residence) -> None:
        self.residence = residence
        self.context = Context()
        self._line = residence.line
        self._saving = asyncio.Lock()

    @property
    def machine(self) -> Machine:
        return self._line.machine

    @property
    def busy_seconds(self) -> float:
        return self._line.busy_seconds

    async def has_processes(self) -> bool:
        """Whether any that a command started is alive. The task's services do not count."""
        header, _ = await self.call("ping")
        return bool(header.get("busy"))

    async def call(
        self,
        operation: str,
        payload: bytes = b"",
        seconds: float | None = None,
        **arguments: object,
    ) -> Reply:
        async with self._working():
            _, reply = await self._send({"op": operation, **arguments}, payload)
            return await self._line.answer(reply, arguments.get("path"), seconds)

    async def call_as_user(self, operation: str, payload: bytes = b"", **arguments: Any) -> Reply:
        """A file call with the rights of the context's user. `call` has root's."""
        if account := self.context.account:
            arguments["acting_as"] = account.ids
        return await self.call(operation, payload, **arguments)

    async def run(self, request: Header, stdin: bytes, timeout: float) -> tuple[Reply, bool]:
        """Runs a command. Returns its reply, and whether it had to be killed."""
        async with self._working():
            call_id, reply = await self._send(request, stdin)
            finished = False
            try:
                finished = await self._line.wait(reply, timeout)
            finally:
                if not finished and not self._line.lost:
                    await self._send({"op": "kill", "target": call_id})
            try:
                return await self._line.answer(reply), not finished
            except OSError as error:
                if error.errno == errno.EINVAL:
                    raise ValueError(error.strerror) from None
                await self._line.lose(f"can no longer start a command: {error.strerror}")

    async def poll(self, operation: str, payload: bytes = b"", **arguments: object) -> Reply:
        """A call that waits on an event, with no deadline and no CPU slot.

        Unless the VM is `pinned`, it may be parked or hibernated while the call waits.
        """
        await asyncio.wait([reply := await self.tell(operation, payload, **arguments)])
        return await self._line.answer(reply, arguments.get("path"))

    async def tell(self, operation: str, payload: bytes = b"", **arguments: object) -> Pending:
        """Sends a call, and does not wait for its reply."""
        async with self.pinned():
            return (await self._send({"op": operation, **arguments}, payload))[1]

    async def attend(self, event: asyncio.Future[Any], seconds: float) -> None:
        """Lets the guest work, on its CPU slots, until the event or for that long."""
        async with self._working():
            await self._line.wait(event, seconds)

    def pinned(self) -> AbstractAsyncContextManager[None]:
        """Keeps the VM running, for as long as something outside is connected to it."""
        return self.residence.pinned()

    async def watch(self) -> None:
        """Raises once a pinned VM is lost. `poll` alone misses a guest that shuts down."""
        while True:
            self._line.check()
            await self._line.check_running()
            await asyncio.sleep(_WATCH_SECONDS)

    async def save(self, folder: Path, lasting: bool) -> None:
        """The VM goes on, even if this fails or is cancelled."""
        saving = asyncio.create_task(self._save(folder, lasting))
        # A caller that is cancelled twice is gone before it fails.
        saving.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            with waiting_on_farm():
                await asyncio.shield(saving)
        finally:
            await asyncio.gather(asyncio.shield(saving), return_exceptions=True)

    async def _save(self, folder: Path, lasting: bool) -> None:
        async with self.residence.working(), self._saving:
            await self._line.hold()
            try:
                await self.machine.save(folder, lasting)
            except (FarmError, OSError) as error:
                # A VMM's own message seldom names this cause.
                host.require_disk_space(folder)
                raise FarmError(f"cannot write a snapshot: {error}") from error
            finally:
                self._line.check()
                await self._line.reopen()

    @asynccontextmanager
    async def _working(self) -> AsyncIterator[None]:
        with waiting_on_farm():
            async with self.residence.working():
                yield

    async def _send(self, header: Header, payload: bytes = b"") -> tuple[int, Pending]:
        async with self._saving:
            return self._line.send(header, payload)
