"""One engine of a pool: it is watched, kept up to date, dropped when it fails, and taken back."""

import asyncio
import logging
import time
from enum import Enum, auto
from typing import NoReturn

from envfarm.policy.openai.waiting import backoff
from envfarm_trainer.remote.board import Board
from envfarm_trainer.remote.canary import Canary
from envfarm_trainer.remote.dialect import Ask, Dialect, Sample
from envfarm_trainer.remote.faults import Busy, Fault, Lost, Mismatch, Unfit
from envfarm_trainer.remote.loader import Loader

_log = logging.getLogger("envfarm.engines")

_FAILURES_IN_A_ROW = 3
_PINGS_PER_TIMEOUT = 6
# A pause returns requests at once, but for one that crossed it on the way and has no tokens yet.
_DRAIN_SECONDS = 2.0


class State(Enum):
    UNKNOWN = auto()
    JOINING = auto()
    UP = auto()
    DOWN = auto()


class Member:
    def __init__(self, dialect: Dialect, board: Board, canary: Canary) -> None:
        self.url = dialect.link.url
        self.loader = Loader(dialect, board, canary)
        self.state = State.UNKNOWN
        self.fault: Fault | None = None
        """Why it last went down."""
        self.rollouts = 0
        self.last_up = 0.0
        self._dialect = dialect
        self._board = board
        self._requests: set[asyncio.Task[Sample]] = set()
        self._verdict: asyncio.Future[Fault] = asyncio.Future()
        self._failures = 0
        self._setbacks = 0
        self._busy_since: float | None = None

    @property
    def serves(self) -> bool:
        return self.state is State.UP and self.loader.version == self._board.version

    async def sample(self, ask: Ask) -> Sample | None:
        """From the board's version at the time of the call. None if it is to be asked again."""
        assert self.serves
        request = asyncio.create_task(self._sample(ask, self.loader.label))
        self._requests.add(request)
        try:
            await asyncio.wait([request])
        finally:
            self._requests.discard(request)
            request.cancel()
        if request.cancelled() or (isinstance(request.exception(), Fault) and not self.serves):
            return None
        return request.result()

    async def check_updatable(self) -> None:
        """Raises `Unfit`, or another fault if the engine cannot say."""
        await self._dialect.label()

    async def run(self) -> None:
        """Until it is cancelled. What must end the run goes on the board."""
        try:
            while True:
                await asyncio.sleep(self._drop(await self._serve()))
        except Exception as error:
            self._board.fatal = self._board.fatal or error
            self._enter(State.DOWN)
        finally:
            self._cancel_requests()
            await self._dialect.link.close()

    async def _sample(self, ask: Ask, salt: str) -> Sample:
        try:
            sample = await self._dialect.sample(ask, salt)
            await self.loader.confirm(sample)
        except Busy:
            raise
        except (Lost, Unfit) as fault:
            if isinstance(fault, Mismatch):
                self.loader.version = None  # A reload and the canary will decide.
            self._condemn(Lost(str(fault)))
            raise
        except Fault as fault:
            self._failures += 1
            if self._failures >= _FAILURES_IN_A_ROW:
                self._condemn(fault)
            raise
        self._failures = 0
        return sample

    def _condemn(self, fault: Fault) -> None:
        if not self._verdict.done():
            self._verdict.set_result(fault)
            self.fault = fault
            self._enter(State.DOWN)

    async def _serve(self) -> Fault:
        self._verdict, self._failures, self._busy_since = asyncio.Future(), 0, None
        jobs: list[asyncio.Future[Fault]] = []
        try:
            await self.loader.inspect()
            self._enter(State.JOINING)
            jobs = [asyncio.create_task(self._follow()), asyncio.create_task(self._watch())]
            ends = [*jobs, self._verdict]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            return next(end for end in ends if end.done()).result()
        except Fault as fault:
            return fault
        finally:
            for job in jobs:
                job.cancel()
            await asyncio.gather(*jobs, return_exceptions=True)

    async def _follow(self) -> NoReturn:
        loader, board = self.loader, self._board
        while True:
            self._busy_since = time.monotonic()
            await loader.catch_up(self._drain)
            if loader.version == board.version:
                if self.state is State.JOINING and self.fault:
                    _log.info("%s serves again", self.url)
                self._busy_since, self._setbacks = None, 0
                self._enter(State.UP)
                # One that is down must not come up again before this task is cancelled.
                await board.until(lambda: self.state is State.UP and not self.serves)

    async def _watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._ping_seconds)
            await self._dialect.ping()

    async def _drain(self) -> None:
        if self._requests:
            await asyncio.wait(self._requests, timeout=_DRAIN_SECONDS)
        self._cancel_requests()

    def _drop(self, fault: Fault) -> float:
        """Returns how long to leave the engine alone."""
        board = self._board
        if board.context_tokens is None:
            # At the start, only an engine that is not there yet is no reason to stop.
            is_fatal = isinstance(fault, Unfit) or self.state in (State.JOINING, State.UP)
        else:
            is_fatal = isinstance(fault, Mismatch) and board.folder is not None
        if is_fatal:
            raise fault
        if not self._setbacks:
            _log.warning("%s; it is left out until it is well", fault)
        self.fault = fault
        self._setbacks += 1
        self._cancel_requests()
        self._enter(State.DOWN)
        # Each step waits for an engine that is loading, so one that fails slowly is tried seldom.
        wasted = time.monotonic() - self._busy_since if self._busy_since else 0.0
        rest = min(backoff(min(self._setbacks, 10)), self._ping_seconds)
        return rest + (self._setbacks - 1) * wasted

    def _enter(self, state: State) -> None:
        if self.state is State.UP:
            self.last_up = time.monotonic()
        self.state = state
        self._board.notify()

    def _cancel_requests(self) -> None:
        for request in self._requests:
            request.cancel()

    @property
    def _ping_seconds(self) -> float:
        return self._dialect.link.config.health_timeout / _PINGS_PER_TIMEOUT
