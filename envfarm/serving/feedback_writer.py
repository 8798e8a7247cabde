"""A server's end of the feedback log. No answer waits for the disk, or fails because of it."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Self, TypeVar

from envfarm.config.realtime import Rating, RealtimeConfig
from envfarm.episode import Segment
from envfarm.errors import FarmError
from envfarm.serving.feedback_log import Entry, FeedbackLog, Key

T = TypeVar("T")

_log = logging.getLogger("envfarm.serving")

_MOST_WAITING_TOKENS = 1 << 20
_FEEDBACK_SECONDS = 5.0
_SWEEP_SECONDS = 60.0
_QUIET_SECONDS = 600.0
_UNTRAINABLE = (
    "an answer was not recorded, as its log-probs are not those that it was sampled by: it had a"
    " seed, a top_p, a schema, a required call or a temperature of 0 (on engines, other than 1)"
)


class FeedbackWriter:
    """One thread does everything in order, so a rating always finds its answer."""

    def __init__(self, config: RealtimeConfig) -> None:
        self._log, self._max_tokens = FeedbackLog(config), config.max_tokens
        self._thread = ThreadPoolExecutor(1, "feedback")
        self._waiting_tokens = 0
        self._quiet_until: dict[str, float] = {}
        self.counts = Counter(recorded=0, untrainable=0, dropped=0)

    @classmethod
    @asynccontextmanager
    async def open(cls, config: RealtimeConfig) -> AsyncIterator[Self]:
        writer = cls(config)
        sweeping = asyncio.create_task(writer._sweep())
        try:
            yield writer
        finally:
            sweeping.cancel()
            closing = writer._run(writer._log.close)
            writer._thread.shutdown(wait=False)
            await closing

    def add(self, key: Key, entry: Entry, segment: Segment | None) -> None:
        if segment is None:
            self._lose("untrainable", _UNTRAINABLE)
        elif len(segment.token_ids) > self._max_tokens:
            self._lose("untrainable", "an answer was not recorded: it is over realtime.max_tokens")
        elif self._waiting_tokens > _MOST_WAITING_TOKENS:
            self._lose("dropped", "an answer was not recorded, as the disk is too slow")
        else:
            self._waiting_tokens += (tokens := len(segment.token_ids))
            adding = self._run(self._log.add, key, replace(entry), segment)
            adding.add_done_callback(lambda _: self._added(adding, tokens))

    async def find(self, key: Key) -> Entry | None:
        return await self._briefly(self._log.find, key)

    async def rate(self, key: Key, rating: Rating) -> bool:
        return bool(await self._briefly(self._log.rate, key, rating))

    def _added(self, adding: asyncio.Future[int], tokens: int) -> None:
        self._waiting_tokens -= tokens
        if error := adding.exception():
            self._lose("dropped", f"an answer was not recorded: {error}")
            return
        self.counts["recorded"] += 1
        if evicted := adding.result():
            self._lose("dropped", "realtime.max_mib is reached, so the oldest answers go", evicted)

    async def _sweep(self) -> None:
        while True:
            await self._briefly(self._log.sweep)
            await asyncio.sleep(_SWEEP_SECONDS)

    def _run(self, function: Callable[..., T], *args: object) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, function, *args)

    async def _briefly(self, function: Callable[..., T], *args: object) -> T | None:
        try:
            async with asyncio.timeout(_FEEDBACK_SECONDS):
                return await self._run(function, *args)
        except (FarmError, TimeoutError) as error:
            self._warn(str(error) or f"{self._log.path}: the disk is too slow")
            return None

    def _lose(self, kind: str, message: str, answers: int = 1) -> None:
        self.counts[kind] += answers
        self._warn(message)

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._quiet_until.get(message, 0):
            self._quiet_until[message] = time.monotonic() + _QUIET_SECONDS
            _log.warning("%s", message)
