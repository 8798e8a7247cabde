"""JSON that strict parsers take, whatever a model or a guest wrote."""

import json
import math
import re
from typing import Any

# Parsers give up at 128 to 255 levels, and a format adds a few of its own.
_DEEPEST = 100
# `str.splitlines` breaks at some of these, and a terminal acts on others.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029]")


def json_line(value: object) -> bytes:
    """A lone surrogate becomes `?`, as it did for the model."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        text = json.dumps(portable(value), ensure_ascii=False)
    return (
        _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode(errors="replace") + b"\n"
    )


def portable(value: Any, depth: int = 0) -> Any:
    """NaN and infinity become null, and what is nested too deeply becomes JSON text."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if not isinstance(value, dict | list):
        return value
    if depth >= _DEEPEST:
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list):
        return [portable(inner, depth + 1) for inner in value]
    return {key: portable(inner, depth + 1) for key, inner in value.items()}
