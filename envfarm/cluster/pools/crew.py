"""All of a run's pools together: their start, each new version, and what ends the run."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from envfarm.cluster.calls import call
from envfarm.cluster.pools.board import Board, Wanted
from envfarm.cluster.pools.keeper import Keeper
from envfarm.cluster.runner import ClusterRunner
from envfarm.policy.learning import Trainer

_log = logging.getLogger(__name__)

_MOST_FALSE_STARTS = 2


class Crew:
    def __init__(
        self, keepers: list[Keeper], board: Board, runner: ClusterRunner, outage_seconds: float
    ) -> None:
        self.keepers, self.board = keepers, board
        self.trainer: Trainer | None = None
        self._runner, self._outage_seconds = runner, outage_seconds
        self._tasks: list[asyncio.Task[None]] = []
        self._failure: Exception | None = None

    async def open(self) -> None:
        """Returns once one pool is open. The others join as they are ready."""
        self._runner.require_pools()
        jobs = [self._republish, *(keeper.run for keeper in self.keepers)]
        self._tasks = [asyncio.create_task(self._guard(job)) for job in jobs]
        await self._until(lambda: any(keeper.pool for keeper in self.keepers))

    async def close(self) -> None:
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def check_answers(self) -> None:
        await self._until(lambda: any(keeper.pool for keeper in self.keepers))
        pool = next(keeper.pool for keeper in self.keepers if keeper.pool)
        await call(pool.actor.check_answers.remote())

    async def announce(self, store: str, version: int) -> None:
        """It waits for no pool, but for the quickest at the start, and if a canary needs it to."""
        board = self.board
        board.is_awaited = board.wanted is None or board.scorer is not None
        board.wanted = Wanted(store, version)
        board.notify()
        await self._until(lambda: not board.is_awaited or self._is_held(version))
        board.is_awaited = False

    async def _guard(self, job: Callable[[], Awaitable[None]]) -> None:
        try:
            await job()
        except Exception as error:
            self._failure = self._failure or error
            self._runner.fail(self._failure)
            self.board.notify()

    async def _until(self, condition: Callable[[], bool]) -> None:
        """A model may take any time to load, so the clock runs only while all are in trouble."""
        board, keepers = self.board, self.keepers

        def is_over() -> bool:
            is_hopeless = not board.wanted and all(
                each.false_starts >= _MOST_FALSE_STARTS for each in keepers
            )
            return bool(self._failure or condition() or is_hopeless)

        def is_stuck() -> bool:
            return all(each.fault for each in keepers)

        while not is_over():
            await board.until(lambda: is_over() or is_stuck())
            await board.until(lambda: is_over() or not is_stuck(), self._outage_seconds)
            if is_stuck():
                break
        if self._failure:
            raise self._failure
        if not condition():
            raise next(each.fault for each in keepers if each.fault)

    async def _republish(self) -> None:
        """If no pool can load the newest version, the store is at fault, and not a pool."""
        board = self.board
        while True:
            await board.until(self._is_refused)
            wanted = board.wanted
            assert wanted and self.trainer and board.feed
            refusal = next(each.fault for each in self.keepers if each.refused == wanted)
            assert refusal
            if wanted.edition:
                raise refusal
            _log.warning("sending version %d again, in full", wanted.version)
            await self.trainer.publish(board.feed)
            if board.wanted == wanted:
                board.wanted = wanted._replace(edition=1)
                board.notify()

    def _is_refused(self) -> bool:
        if (wanted := self.board.wanted) is None or self._is_held(wanted.version):
            return False
        live = [each for each in self.keepers if each.pool]
        refusals = [each.refused == wanted for each in live]
        # A pool that is cut off must neither hold the repair up nor end the run.
        others_agree = all(refusals) if wanted.edition else all(each.fault for each in live)
        return any(refusals) and others_agree

    def _is_held(self, version: int) -> bool:
        return any(keeper.version == version for keeper in self.keepers)
