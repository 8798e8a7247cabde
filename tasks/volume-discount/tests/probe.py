"""Prices an order, whose lines are [item, unit cents, quantity]."""

from billing import Line, make_invoice, quote


def price(*rows, tax_percent=0):
    lines = [Line(*row) for row in rows]
    invoice = make_invoice(lines, tax_percent)
    return {"cents": [invoice.subtotal, invoice.tax, invoice.total], "quotes": [*map(quote, lines)]}
