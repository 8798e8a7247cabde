"""How long to wait before a request is sent, or tried again."""

import asyncio
import random
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

_FIRST_SECONDS = 1.0
_LONGEST_SECONDS = 30.0


class Pace:
    """Lets requests go one by one, in order, each once those before it are paid for in time.

    Nothing is saved up for a burst, as servers enforce a limit a minute over shorter spans too.
    """

    def __init__(self, requests_per_minute: int | None, tokens_per_minute: int | None) -> None:
        self._request_seconds = 60 / requests_per_minute if requests_per_minute else 0.0
        self._token_seconds = 60 / tokens_per_minute if tokens_per_minute else 0.0
        self._quiet_until = self._tokens_paid_at = 0.0
        self._queue = asyncio.Lock()

    async def wait(self, tokens: int) -> None:
        async with self._queue:
            while (seconds := max(self._quiet_until, self._tokens_paid_at) - time.monotonic()) > 0:
                await asyncio.sleep(seconds)
            self.hold(self._request_seconds)
            self.charge(tokens)

    def hold(self, seconds: float) -> None:
        self._quiet_until = max(self._quiet_until, time.monotonic() + seconds)

    def charge(self, tokens: int) -> None:
        """Fewer than none are a refund."""
        start = max(self._tokens_paid_at, time.monotonic())
        self._tokens_paid_at = start + tokens * self._token_seconds


def backoff(failures: int) -> float:
    """Jittered, so that requests that failed together do not come back together."""
    return min(_FIRST_SECONDS * 2.0 ** min(failures - 1, 32), _LONGEST_SECONDS) * random.uniform(
        0.5, 1
    )


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a response asks for, if it does."""
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    if (until := _date(value)) is None:
        return None
    # The server's own clock, as ours may differ from it by more than the wait.
    now = _date(headers.get("Date", "")) or datetime.now(UTC)
    return max((until - now).total_seconds(), 0.0)


def _date(text: str) -> datetime | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=UTC)
