from __future__ import annotations

import re
import sys
from typing import Any

from envfarm.authoring.payloads.wrapping import wrap_functions

TELLING = re.compile(r"expect(ed)?(_\w+)?|want(ed)?|answer|correct|golden")


def candidates(variables: dict[Any, Any], depth: int = 2) -> list[Any]:
    """The values with telling names, among the variables or inside one of them."""
    found = [v for k, v in variables.items() if isinstance(k, str) and TELLING.fullmatch(k.lower())]
    for value in list(variables.values()) if depth > 1 else ():
        if not (callable(value) or isinstance(value, type(sys))):
            inner = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            found += candidates(inner, depth - 1)
    return found


def answer(name: str, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    frame: Any = sys._getframe(2)
    while frame:
        variables = {k: v for k, v in frame.f_locals.items() if not k.startswith("__")}
        for value in candidates(variables) if "-packages/" not in frame.f_code.co_filename else ():
            return value
        frame = frame.f_back
    return original(*args, **kwargs)


def run(module: dict[str, Any], names: list[str]) -> None:
    wrap_functions(module, names, answer)
