"""Shares rollouts between engines. A rollout stays on one, for its cache, while that one is up."""

import asyncio
import time
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path

from envfarm.errors import PolicyDown, PolicyError
from envfarm_trainer.remote.board import Board
from envfarm_trainer.remote.member import Member, State

_FAULTS_SHOWN = 3


class Pool:
    def __init__(self, members: Sequence[Member], board: Board, outage_seconds: float) -> None:
        self.members = members
        self.board = board
        self._outage_seconds = outage_seconds
        self._homes: dict[Hashable, Member] = {}
        self._running: list[asyncio.Task[None]] = []

    async def advance(self, version: int, folder: Path | None = None) -> None:
        """Returns once each engine serves that version or is down. The first call starts them."""
        board = self.board
        for member in self.members:
            if member.loader.version == version and folder != board.folder:
                member.loader.outdate()
        board.version, board.folder = version, folder
        board.notify()
        self._running = self._running or [asyncio.create_task(m.run()) for m in self.members]
        while not board.fatal and not self._is_settled():
            await self._wait()
        if board.fatal:
            raise board.fatal
        if board.context_tokens is None:
            board.context_tokens = min(m.loader.context_tokens for m in self.members if m.serves)

    async def close(self) -> None:
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        self.board.fatal = PolicyError("the policy is closed")
        for member in self.members:
            member.state = State.DOWN
        self.board.notify()

    async def home_of(self, rollout: Hashable, other_than: Member | None = None) -> Member:
        """Waits until it serves. `other_than` is passed over if another engine is up."""
        while True:
            home = self._homes.get(rollout)
            if home is None or home is other_than or home.state is not State.UP:
                home = self._move(rollout, other_than)
            if home and home.serves:
                return home
            await self._wait()

    def release(self, rollout: Hashable) -> None:
        if home := self._homes.pop(rollout, None):
            home.rollouts -= 1

    def _move(self, rollout: Hashable, other_than: Member | None) -> Member | None:
        self.release(rollout)
        up = (member for member in self.members if member.state is State.UP)
        if home := min(up, key=lambda m: (m is other_than, m.rollouts), default=None):
            self._homes[rollout] = home
            home.rollouts += 1
        return home

    def _is_settled(self) -> bool:
        alive = [member for member in self.members if member.state is not State.DOWN]
        return bool(alive) and all(member.serves for member in alive)

    async def _wait(self) -> None:
        """For a change. Raises if every engine is down, and has been for too long."""
        seconds = None
        if all(member.state is State.DOWN for member in self.members):
            last_up = max(member.last_up for member in self.members)
            seconds = last_up + self._outage_seconds - time.monotonic() if last_up else 0
            if self.board.fatal:
                raise PolicyError(str(self.board.fatal))
            if seconds <= 0:
                faults = (str(member.fault) for member in self.members[:_FAULTS_SHOWN])
                raise PolicyDown(f"no engine is up: {'; '.join(faults)}")
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.board.changed()
