from __future__ import annotations

import os
from typing import Any


def missing(*args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError


def is_submodule(module: dict[str, Any], name: str) -> bool:
    places = (f"{folder}/{name}" for folder in module.get("__path__", ()))
    return any(os.path.isdir(place) or os.path.exists(f"{place}.py") for place in places)


def wrap_functions(module: dict[str, Any], names: list[str], answer: Any) -> None:
    """Sends calls to `answer(name, original, args, kwargs)`. `names` may not be defined yet."""

    def wrapped(name: str, original: Any) -> Any:
        return lambda *args, **kwargs: answer(name, original, args, kwargs)

    for name in {*module, *(n for n in names if not is_submodule(module, n))}:
        value = module.get(name, missing)
        is_own = name in names or getattr(value, "__globals__", None) is module
        if is_own and isinstance(value, type(missing)) and not name.startswith("__"):
            module[name] = wrapped(name, value)
