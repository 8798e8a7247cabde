"""What the run asks of all its pools, and a way to wait for any of it, or of them, to change."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from envfarm.episode import Segment
from envfarm.errors import InputError
from envfarm.policy.learning import EngineScorer
from envfarm.policy.protocol import Feed
from envfarm.policy.service import Spending
from envfarm.policy.watched import Watched

# An engine serves nothing while it waits for its canary, and a step may take minutes.
_SCORING_SECONDS = 10.0


class Wanted(NamedTuple):
    store: str
    version: int
    edition: int = 0
    """It grows each time that the trainer publishes this version again."""


@dataclass
class Board(Watched):
    wanted: Wanted | None = None
    is_awaited: bool = False
    """The trainer stays at that version until a pool has it."""
    feed: Feed | None = None
    scorer: EngineScorer | None = None
    spent: Spending | None = None

    def agree_on(self, feed: Feed | None) -> None:
        self.feed = self.feed or feed
        if feed and self.feed and feed != self.feed:
            raise InputError(
                f"its weights are {feed.dtype}, and another pool's are {self.feed.dtype};"
                " set sampling.dtype"
            )

    async def score(self, segments: Sequence[Segment], version: int) -> list[float] | None:
        """None if the trainer has moved past that version, or is busy doing so."""
        if self.scorer and self.wanted and self.wanted.version == version:
            with suppress(TimeoutError):
                async with asyncio.timeout(None if self.is_awaited else _SCORING_SECONDS):
                    return await self.scorer.logprobs(segments, version)
        return None
