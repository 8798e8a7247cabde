"""A sandbox and its folder, which holds all that the task has written."""

import asyncio
import socket
from pathlib import Path
from typing import Self

from envfarm.cache import Entry
from envfarm.errors import FarmError, GuestError
from envfarm.farm import host
from envfarm.farm.backends import process_files
from envfarm.farm.backends.process_sandbox import Sandbox
from envfarm.farm.runtime import Runtime
from envfarm.guest.sandbox import UPPER
from envfarm.scratch import Scratch


class ProcessMachine:
    _sandbox: Sandbox

    def __init__(self, runtime: Runtime, image: Entry | Scratch, saved: Path | None) -> None:
        # Holding these keeps the cache from evicting what the sandbox has mounted.
        self._runtime, self._image = runtime, image
        self._scratch = Scratch()
        self._upper = self._scratch.path / UPPER
        self._is_connected = False
        self._starting = asyncio.create_task(self._start(saved))
        self._closing: asyncio.Task[None] | None = None

    @classmethod
    async def start(cls, runtime: Runtime, image: Entry | Scratch, saved: Path | None) -> Self:
        """A start runs to its end even if this is cancelled, so that all of it can be undone."""
        machine = cls(runtime, image, saved)
        try:
            await asyncio.shield(machine._starting)
        except BaseException:
            await machine.close()
            raise
        return machine

    async def _start(self, saved: Path | None) -> None:
        self._upper.mkdir()
        self._upper.chmod(0o755)
        if saved:
            await process_files.restore(saved, self._upper)
        image = self._image.path / process_files.ROOT
        self._sandbox = Sandbox(self._runtime, image, self._scratch.path)
        await self._sandbox.await_agent()

    @property
    def pid(self) -> int:
        return self._sandbox.child.pid

    def pids(self) -> list[int]:
        return self._sandbox.pids()

    async def connect(self) -> socket.socket | None:
        was_connected, self._is_connected = self._is_connected, True
        return None if was_connected else socket.socket(fileno=self._sandbox.connection.detach())

    async def save(self, folder: Path, lasting: bool) -> None:
        await process_files.save(self._upper, folder)

    async def hibernate(self) -> None:
        raise FarmError("the process backend cannot hibernate")

    async def revive(self) -> None:
        raise FarmError("the process backend cannot hibernate")

    def check(self) -> None:
        """The task writes straight to the host's disk, and must not be blamed if that is full."""
        if not self._closing:
            host.require_disk_space(self._scratch.path)

    async def is_running(self) -> bool:
        return self._sandbox.is_alive()

    async def blame(self, symptom: str) -> GuestError | FarmError:
        """A task cannot see the agent or bwrap, so their end is not its doing."""
        if self._sandbox.is_alive():
            return GuestError(f"the machine {symptom}")
        return FarmError(f"the VM was lost: {await self._sandbox.child.describe_failure()}")

    async def close(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        try:
            await asyncio.gather(self._starting, return_exceptions=True)
            if hasattr(self, "_sandbox"):
                await self._sandbox.end()
        finally:
            await asyncio.to_thread(self._scratch.remove)
