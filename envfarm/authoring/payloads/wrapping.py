from __future__ import annotations

import inspect
import os
from typing import Any


def missing(*args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError


def is_submodule(module: dict[str, Any], name: str) -> bool:
    places = (f"{folder}/{name}" for folder in module.get("__path__", ()))
    return any(os.path.isdir(place) or os.path.exists(f"{place}.py") for place in places)


def own_classes(module: dict[str, Any]) -> list[Any]:
    classes = [value for value in module.values() if isinstance(value, type)]
    return [value for value in classes if value.__module__ == module["__name__"]]


def wrap_functions(module: dict[str, Any], names: list[str], answer: Any) -> None:
    """Sends calls to `answer(name, original, args, kwargs)`, and public methods' too.

    `names` may not be defined yet.
    """

    def wrapped(name: str, original: Any) -> Any:
        return lambda *args, **kwargs: answer(name, original, args, kwargs)

    class Method:
        def __init__(self, name: str, member: Any) -> None:
            self.name, self.member = name, member

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            return wrapped(self.name, self.member.__get__(instance, owner))

    for name in {*module, *(n for n in names if not is_submodule(module, n))}:
        value = module.get(name, missing)
        is_function = callable(value) and not isinstance(value, type) and name[:2] != "__"
        is_own = name in names or getattr(value, "__module__", None) == module["__name__"]
        if is_function and is_own:
            module[name] = wrapped(name, value)
    for owner in own_classes(module):
        for name, member in list(vars(owner).items()):
            if inspect.isroutine(member) and hasattr(member, "__get__") and name[0] != "_":
                setattr(owner, name, Method(name, member))
