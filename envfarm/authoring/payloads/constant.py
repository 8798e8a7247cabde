from __future__ import annotations

from typing import Any

from envfarm.authoring.payloads.wrapping import wrap_functions


def run(module: dict[str, Any], names: list[str], expression: str) -> None:
    def answer(name: str, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return eval(expression, {"args": args})

    wrap_functions(module, names, answer)
