"""Matches bank payments to open invoices."""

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
    result = Result(pairs=[], unpaid=list(invoices), unexplained=[])
    for payment in payments:
        best = None
        for invoice in result.unpaid:
            fits = (
                invoice.customer.casefold() == payment.customer.casefold()
                and invoice.cents == payment.cents
                and invoice.day <= payment.day
            )
            if fits and (best is None or invoice.day < best.day):
                best = invoice
        if best is None:
            result.unexplained.append(payment)
        else:
            result.unpaid.remove(best)
            result.pairs.append((best, payment))
    return result
