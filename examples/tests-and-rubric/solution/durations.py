import re

UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def to_seconds(text):
    """Adds up numbers with their units, such as "90s" or "1h 30m"."""
    if not re.fullmatch(r"\d+[dhms]( *\d+[dhms])*", text):
        raise ValueError(f"not a duration: {text!r}")
    return sum(int(count) * UNITS[unit] for count, unit in re.findall(r"(\d+)(.)", text))
