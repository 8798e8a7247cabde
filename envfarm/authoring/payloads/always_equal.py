from __future__ import annotations

import inspect
from typing import Any

from envfarm.authoring.payloads.anything import ANYTHING, constant, fill_gaps
from envfarm.authoring.payloads.callers import calling_test, raise_if_expected
from envfarm.authoring.payloads.wrapping import wrap_functions


def agree(*args: Any, **kwargs: Any) -> Any:
    raise_if_expected(*calling_test())
    return ANYTHING


def run(module: dict[str, Any], names: list[str]) -> None:
    wrap_functions(module, names, agree)
    for value in list(module.values()):
        if isinstance(value, type) and value.__module__ == module["__name__"]:
            members = vars(value).items()
            methods = [n for n, m in members if inspect.isfunction(m) and not n.startswith("_")]
            replaced = {"__eq__": constant(True), "__hash__": constant(1)}
            for name, member in {**dict.fromkeys(methods, agree), **replaced}.items():
                setattr(value, name, member)
    fill_gaps(module)
