"""The host's side of one agent. Every call takes a CPU slot and has a deadline.

Deadlines run on a clock that leaves out queueing, snapshots, and a busy or stalled host.
"""

import asyncio
import errno
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn, TypeVar

from pydantic import BaseModel, Field, ValidationError

from envfarm.errors import FarmError, GuestError
from envfarm.farm.admission import CpuClaim, MemoryCharge
from envfarm.farm.backends.protocol import Machine, SavedState
from envfarm.farm.channel import Channel
from envfarm.farm.stopwatch import waiting_on_farm
from envfarm.farm.usage import LoadFreeClock, private_mib
from envfarm.guest.protocol import Header, Reply

ANSWER_SECONDS = 60.0
_TICK_SECONDS = 0.25

ModelT = TypeVar("ModelT", bound=BaseModel)


class _Failure(BaseModel):
    errno: int = Field(gt=0, lt=4096)
    message: str = Field(max_length=10_000)


def parse(model: type[ModelT], header: Header) -> ModelT:
    try:
        return model.model_validate(header)
    except ValidationError:
        raise GuestError("the machine sent a malformed reply") from None


class Link:
    def __init__(self, machine: Machine, cpu: CpuClaim, memory: MemoryCharge) -> None:
        self.machine = machine
        self.busy_seconds = 0.0
        """The time that calls have taken, on the deadlines' clock."""
        self._cpu = cpu
        self._memory = memory
        self._channel = Channel(machine.reader, machine.writer)
        self._saving = asyncio.Lock()
        self._paused = False
        self._lost: GuestError | FarmError | None = None

    async def call(self, operation: str, payload: bytes = b"", **arguments: object) -> Reply:
        """Raises `OSError` if the call failed inside a healthy guest."""
        async with self._working():
            _, reply = await self._send({"op": operation, **arguments}, payload)
            return await self._answer(reply, arguments.get("path"))

    async def run(self, request: Header, stdin: bytes, timeout: float) -> tuple[Reply, bool]:
        """Runs a command. Returns its reply, and whether it had to be killed."""
        async with self._working():
            call_id, reply = await self._send(request, stdin)
            finished = False
            try:
                finished = await self._wait(reply, timeout)
            finally:
                if not finished and not self._lost:
                    await self._send({"op": "kill", "target": call_id})
            try:
                return await self._answer(reply), not finished
            except OSError as error:
                if error.errno == errno.EINVAL:
                    raise ValueError(error.strerror) from None
                await self._lose(f"can no longer start a command: {error.strerror}")

    async def wake(self, seconds: float = ANSWER_SECONDS) -> None:
        """The first call to a new machine: it sets the clock and reseeds the kernel."""
        async with self._working():
            await self._answer(self._send_wake(is_clone=True), seconds=seconds)

    async def save(self, state: SavedState) -> None:
        async with self._working(), self._saving:
            await self._answer(self._channel.send({"op": "hold"})[1])
            self._paused = True
            try:
                await self.machine.save(state)
            except BaseException:
                self._lost = FarmError("the VM was lost in an unfinished snapshot")
                raise
            finally:
                self._paused = False
            await self._answer(self._send_wake(is_clone=False))

    async def close(self) -> None:
        self._lost = FarmError("the VM is closed")
        await self.machine.close()

    @asynccontextmanager
    async def _working(self) -> AsyncIterator[None]:
        with waiting_on_farm():
            async with self._cpu.working():
                if self._lost:
                    raise self._lost
                yield
        self._memory.grow_to(private_mib(self.machine.pid))

    async def _send(
        self, header: Header, payload: bytes = b""
    ) -> tuple[int, asyncio.Future[Reply]]:
        async with self._saving:
            return self._channel.send(header, payload)

    def _send_wake(self, is_clone: bool) -> asyncio.Future[Reply]:
        header = {"op": "wake", "now_ns": time.time_ns(), "is_clone": is_clone}
        return self._channel.send(header, os.urandom(32))[1]

    async def _answer(
        self, reply: asyncio.Future[Reply], path: object = None, seconds: float = ANSWER_SECONDS
    ) -> Reply:
        if not await self._wait(reply, seconds):
            await self._lose(f"gave no answer for {seconds:g} s")
        header, payload = reply.result()
        if "errno" in header:
            failure = parse(_Failure, header)
            raise OSError(failure.errno, failure.message, *([path] if path else []))
        return header, payload

    async def _wait(self, reply: asyncio.Future[Reply], seconds: float) -> bool:
        clock = LoadFreeClock(self.machine.pid)
        while not reply.done() and seconds > 0:
            if self._channel.broken.done():
                await self._lose(self._channel.broken.result())
            either: list[asyncio.Future[Reply] | asyncio.Task[str]] = [reply, self._channel.broken]
            tick = min(seconds, _TICK_SECONDS)
            await asyncio.wait(either, timeout=tick, return_when=asyncio.FIRST_COMPLETED)
            lap = clock.lap(expected=tick)
            if self._paused:
                continue
            seconds -= lap.seconds
            self.busy_seconds += lap.seconds
            if lap.idle and not reply.done():
                # A command that sleeps should not keep other VMs from working.
                self._cpu.give_up()
                if not await self.machine.is_running() and not self._paused:
                    await self._lose("stopped")
        return reply.done()

    async def _lose(self, symptom: str) -> NoReturn:
        self._lost = self._lost or await self.machine.blame(symptom)
        raise self._lost
