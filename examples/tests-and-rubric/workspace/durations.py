import re

UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def to_seconds(text):
    """Reads a number and its unit, such as "90s"."""
    match = re.match(r"(\d+)([dhms])", text)
    if not match:
        raise ValueError(f"not a duration: {text!r}")
    return int(match[1]) * UNITS[match[2]]
