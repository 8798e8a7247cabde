from billing.invoice import Line
from billing.money import dollars
from billing.tiers import discount_percent


def quote(line: Line) -> str:
    text = f"{line.quantity} x {line.item}: {dollars(line.net_cents)}"
    percent = discount_percent(line.quantity)
    return f"{text} ({percent}% off)" if percent else text
