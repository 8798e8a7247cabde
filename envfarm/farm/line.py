"""Calls to one agent, each with a deadline, and the blame when one fails.

Deadlines run on a clock that leaves out queueing, snapshots, and a busy or stalled host.
"""

import asyncio
import os
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from pydantic import BaseModel, Field, ValidationError

from envfarm.errors import FarmError, GuestError
from envfarm.farm.backends.protocol import Machine
from envfarm.farm.channel import Channel, Pending
from envfarm.farm.usage import LoadFreeClock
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


class Line:
    """`on_tick` is told, a few times a second during a call, whether the guest looks idle.

    `stopped_seconds` gives how long the farm has kept the VM from running during calls, in all.
    """

    def __init__(
        self,
        machine: Machine,
        on_reply: Callable[[Header], None],
        on_tick: Callable[[bool], None],
        on_break: Callable[[], None],
        on_loss: Callable[[], None],
        stopped_seconds: Callable[[], float],
    ) -> None:
        self.machine = machine
        self.lost: GuestError | FarmError | None = None
        self.busy_seconds = 0.0
        """The time that calls have taken, on the deadlines' clock."""
        self.clock_is_stale = False
        self._channel = Channel(on_reply, on_break)
        self._on_tick = on_tick
        self._on_loss = on_loss
        self._stopped_seconds = stopped_seconds
        self._is_held = False
        self._holds = 0

    @property
    def is_connected(self) -> bool:
        return not self._channel.broken

    async def open(self, seconds: float | None = None, is_clone: bool = False) -> None:
        """Greets a new or held agent: this sets its clock and reseeds its kernel."""
        if connection := await self.machine.connect():
            await self._channel.attach(connection)
        self._channel.may_drop, self._is_held, self.clock_is_stale = False, False, True
        _, reply = self.send({"op": "wake", "is_clone": is_clone}, os.urandom(32))
        await self.answer(reply, seconds=seconds)

    async def reopen(self) -> None:
        """The guest was fine when it was held, so it is not to blame if it no longer answers."""
        try:
            await self.open()
        except (FarmError, GuestError, OSError) as error:
            self.end(FarmError(str(error)))
            self.lost = FarmError(f"the VM did not survive being saved: {error}")
            self.check()

    async def hold(self) -> None:
        """Silences the agent until `reopen`. Nothing may be sent in between."""
        await self.answer(self.send({"op": "hold"})[1])
        self._channel.may_drop = self._is_held = True
        self._holds += 1

    def send(self, header: Header, payload: bytes = b"") -> tuple[int, Pending]:
        self.check()
        if self.clock_is_stale:
            header = header | {"now_ns": time.time_ns()}
        sent = self._channel.send(header, payload)
        self.clock_is_stale = False
        return sent

    async def answer(
        self, reply: Pending, path: object = None, seconds: float | None = None
    ) -> Reply:
        """Raises `OSError` if the call failed inside a healthy guest."""
        if not await self.wait(reply, seconds := seconds or ANSWER_SECONDS):
            await self.lose(f"gave no answer for {seconds:g} s")
        if (result := reply.result()) is None:
            await self.lose(self._channel.broken)
        try:
            self.machine.check()
        except FarmError as error:
            self.end(error)
            raise
        if "errno" in result[0]:
            failure = parse(_Failure, result[0])
            raise OSError(failure.errno, failure.message, *([path] if path else []))
        return result

    async def wait(self, reply: asyncio.Future[Any], seconds: float) -> bool:
        if reply.done():
            return True
        clock = LoadFreeClock(self.machine.pids, self._stopped_seconds)
        while not reply.done() and seconds > 0:
            await asyncio.wait([reply], timeout=(tick := min(seconds, _TICK_SECONDS)))
            lap = clock.lap(expected=tick)
            if self._is_held:
                continue
            seconds -= lap.seconds
            self.busy_seconds += lap.seconds
            if not reply.done():
                self._on_tick(lap.idle)
                if lap.idle:
                    await self.check_running()
        return reply.done()

    async def check_running(self) -> None:
        """A guest that shuts down leaves its channel open."""
        holds = self._holds
        if not (self._is_held or await self.machine.is_running() or holds != self._holds):
            await self.lose("stopped")

    def check(self) -> None:
        if self.lost:
            raise type(self.lost)(*self.lost.args)

    async def lose(self, symptom: str) -> NoReturn:
        self.end(self.lost or await self.machine.blame(symptom))
        assert self.lost
        raise type(self.lost)(*self.lost.args)

    def end(self, reason: GuestError | FarmError) -> None:
        """Every call, waiting or to come, now fails with the first reason given."""
        if not self.lost:
            self.lost = reason
            self._channel.fail(str(reason))
            self._on_loss()
