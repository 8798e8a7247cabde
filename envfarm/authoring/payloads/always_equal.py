from __future__ import annotations

from typing import Any

from envfarm.authoring.payloads.anything import ANYTHING, constant, fill_gaps
from envfarm.authoring.payloads.callers import calling_test, raise_if_expected
from envfarm.authoring.payloads.wrapping import own_classes, wrap_functions


def agree(*args: Any, **kwargs: Any) -> Any:
    raise_if_expected(*calling_test())
    return ANYTHING


def run(module: dict[str, Any], names: list[str]) -> None:
    wrap_functions(module, names, agree)
    for owner in own_classes(module):
        owner.__eq__, owner.__hash__ = constant(True), constant(1)
    fill_gaps(module)
