import random
import sys

import pytest
from ledger import Entry, Result, reconcile


def reference(invoices, payments):
    result = Result([], list(invoices), [])
    for payment in payments:
        fitting = [
            invoice
            for invoice in result.unpaid
            if invoice.customer.casefold() == payment.customer.casefold()
            and invoice.cents == payment.cents
            and invoice.day <= payment.day
        ]
        if fitting:
            oldest = min(fitting, key=lambda invoice: invoice.day)
            result.unpaid.remove(oldest)
            result.pairs.append((oldest, payment))
        else:
            result.unexplained.append(payment)
    return result


def test_results_are_unchanged():
    rng = random.Random(0)

    def entries(count):
        customers = ["Straße", "STRASSE", "depot"]
        return [
            Entry(rng.choice("xy"), rng.choice(customers), rng.choice([5, 9]), rng.randrange(3))
            for _ in range(count)
        ]

    for count in range(30):
        invoices, payments = entries(count), entries(29 - count)
        arguments = list(invoices), list(payments)
        assert reconcile(*arguments) == reference(invoices, payments)
        assert arguments == (invoices, payments)


class Traced(int):
    """Compares in Python, so that the scans inside min and sorted count as work."""

    __hash__ = int.__hash__

    def __eq__(self, other):
        return int(self) == other

    def __lt__(self, other):
        return int(self) < int(other)

    def __gt__(self, other):
        return int(self) > int(other)


def work(size, customers, payment_day):
    days = random.Random(0).sample(range(size), size)
    invoices = [Entry(f"i{day}", f"c{day % customers}", Traced(500), Traced(day)) for day in days]
    payments = [
        Entry(f"p{n}", f"c{n % customers}", Traced(500), Traced(payment_day)) for n in range(size)
    ]
    events = 0

    def count(frame, event, arg):
        nonlocal events
        events += 1
        return count

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        reconcile(invoices, payments)
    finally:
        sys.settrace(previous)
    return events


@pytest.mark.parametrize(
    ("customers", "payment_day"),
    [(1000, 1000), (1, 1000), (1, -1)],
    ids=["many customers", "subscription", "early payments"],
)
def test_work_grows_about_linearly(customers, payment_day):
    # Eight times the input costs about 13 times the work at n log n, and 64 times at n squared.
    assert work(240, customers, payment_day) < 22 * work(30, customers, payment_day)
