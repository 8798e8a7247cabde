"""Matches bank payments to open invoices."""

from collections import defaultdict, deque
from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    id: str
    customer: str
    cents: int
    day: int


@dataclass
class Result:
    pairs: list[tuple[Entry, Entry]]
    unpaid: list[Entry]
    unexplained: list[Entry]


def reconcile(invoices: list[Entry], payments: list[Entry]) -> Result:
    """Let each payment in turn settle the oldest open invoice that it fits.

    Ids are not unique: branches number their invoices independently.
    """
    unpaid = dict(enumerate(invoices))
    oldest_first: defaultdict[tuple[str, int], deque[int]] = defaultdict(deque)
    for index, invoice in sorted(unpaid.items(), key=lambda item: item[1].day):
        oldest_first[invoice.customer.casefold(), invoice.cents].append(index)

    pairs = []
    unexplained = []
    for payment in payments:
        queue = oldest_first[payment.customer.casefold(), payment.cents]
        if queue and unpaid[queue[0]].day <= payment.day:
            pairs.append((unpaid.pop(queue.popleft()), payment))
        else:
            unexplained.append(payment)
    return Result(pairs, list(unpaid.values()), unexplained)
