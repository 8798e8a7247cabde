from bisect import bisect_right

THRESHOLDS = (10, 50, 200)
PERCENTS = (0, 5, 10, 15)


def discount_percent(quantity: int) -> int:
    if quantity < 1:
        raise ValueError(f"quantity must be at least 1, not {quantity}")
    return PERCENTS[bisect_right(THRESHOLDS, quantity)]
