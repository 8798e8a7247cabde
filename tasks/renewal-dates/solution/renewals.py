"""When a subscription is billed next."""

from calendar import monthrange
from datetime import UTC, datetime


def _parse(timestamp: str) -> datetime:
    moment = datetime.fromisoformat(timestamp)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _add_months(moment: datetime, months: int) -> datetime:
    years, month = divmod(moment.month - 1 + months, 12)
    day = min(moment.day, monthrange(moment.year + years, month + 1)[1])
    return moment.replace(year=moment.year + years, month=month + 1, day=day)


def next_renewals(started: str, now: str, count: int, months: int = 1) -> list[str]:
    sign_up, cutoff = _parse(started), _parse(now)
    elapsed = 0
    renewals: list[str] = []
    while len(renewals) < count:
        elapsed += months
        renewal = _add_months(sign_up, elapsed).astimezone(UTC)
        if renewal > cutoff:
            renewals.append(renewal.strftime("%Y-%m-%dT%H:%M:%SZ"))
    return renewals
