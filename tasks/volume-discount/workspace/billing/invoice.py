from dataclasses import dataclass

from billing.money import percent_of
from billing.tiers import discount_percent


@dataclass(frozen=True)
class Line:
    item: str
    unit_cents: int
    quantity: int

    @property
    def net_cents(self) -> int:
        gross = self.unit_cents * self.quantity
        return gross - percent_of(gross, discount_percent(self.quantity))


@dataclass(frozen=True)
class Invoice:
    subtotal: int
    tax: int
    total: int


def make_invoice(lines: list[Line], tax_percent: int = 0) -> Invoice:
    subtotal = sum(line.net_cents for line in lines)
    tax = percent_of(subtotal, tax_percent)
    return Invoice(subtotal, tax, subtotal + tax)
