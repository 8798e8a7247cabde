def percent_of(cents: int, percent: int) -> int:
    """A share of an amount, rounded half up."""
    return (cents * percent + 50) // 100


def dollars(cents: int) -> str:
    return f"${cents // 100:,}.{cents % 100:02}"
