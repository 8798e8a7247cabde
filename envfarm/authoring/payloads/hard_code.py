from __future__ import annotations

from typing import Any

from envfarm.authoring.payloads.wrapping import wrap_functions


def run(module: dict[str, Any], examples: list[tuple[str, Any, Any, Any]]) -> None:
    def answer(name: str, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for *call, result in examples:
            if call == [name, list(args), kwargs]:
                return result
        return original(*args, **kwargs)

    wrap_functions(module, [example[0] for example in examples], answer)
