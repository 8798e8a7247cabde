"""How long to wait before a request is tried again."""

import random
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

_FIRST_SECONDS = 1.0
_LONGEST_SECONDS = 30.0


def backoff(failures: int) -> float:
    """Jittered, so that requests that failed together do not come back together."""
    return min(_FIRST_SECONDS * 2.0 ** (failures - 1), _LONGEST_SECONDS) * random.uniform(0.5, 1)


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
