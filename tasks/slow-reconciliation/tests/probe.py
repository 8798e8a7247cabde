"""Reconciles a generated month, and reports a checksum that only the right result has."""

import random
import sys
from functools import cache
from operator import attrgetter
from zlib import crc32

from ledger import Entry, reconcile

FIELDS = attrgetter("id", "customer", "cents", "day")


def month_end(size, customers, days):
    refuse_quadratic_work()
    rng = random.Random(size)
    invoices, payments = (entries(rng, size, customers, days) for _ in range(2))
    result = reconcile(invoices, payments)
    paired = [entry for pair in result.pairs for entry in pair]
    # The arguments are in the checksum too, as they must not change.
    lists = paired, result.unpaid, result.unexplained, invoices, payments
    text = repr([list(map(FIELDS, found)) for found in lists])
    return {"pairs": len(result.pairs), "checksum": crc32(text.encode())}


def entries(rng, size, customers, days):
    columns = "wxyz", customers, [700] * 9 + [1250], range(days)
    return list(map(Entry, *(rng.choices(column, k=size) for column in columns)))


@cache
def refuse_quadratic_work():
    """Spares a slow submission the timeout. One that evades this count still meets that."""
    for customers, payment_day in [(999, 999), (1, 999), (1, -1)]:
        small, large = (work(size, customers, payment_day) for size in (30, 240))
        if large >= 22 * small:
            raise RuntimeError(f"8 times the input took {large // small} times the work")


class Counted(int):
    """Compares in Python, so that the scans inside min and sorted count as work."""

    __hash__ = int.__hash__

    def __eq__(self, other):
        return int(self) == other

    def __lt__(self, other):
        return int(self) < int(other)

    def __gt__(self, other):
        return int(self) > int(other)


def work(size, customers, payment_day):
    def entry(number, day):
        return Entry(str(number), f"c{number % customers}", Counted(700), Counted(day))

    invoices = [entry(day, day) for day in random.Random(0).sample(range(size), size)]
    payments = [entry(number, payment_day) for number in range(size)]
    events = 0

    def count(*_):
        nonlocal events
        events += 1
        return count

    sys.settrace(count)
    try:
        reconcile(invoices, payments)
    finally:
        sys.settrace(None)
    return events
