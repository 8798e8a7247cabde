"""Tools as methods. TRL takes no schemas: it derives them from signatures and docstrings."""

import inspect
import keyword
import operator
from collections.abc import Callable, Coroutine, Mapping
from functools import reduce
from typing import Any, Literal

from envfarm.errors import InputError

_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "null": type(None)}
# TRL calls these itself.
_RESERVED = ("reset", "get_reward")

Method = Callable[..., Coroutine[Any, Any, str]]


def method_for(schema: Mapping[str, Any]) -> Method:
    """It hands whatever it is given to its object's `_step`, for the toolbox to check."""
    function = schema["function"]
    name, arguments = function["name"], function["parameters"]["properties"]
    if name in _RESERVED or name.startswith("_"):
        raise InputError(f"tools: TRL cannot call a tool named '{name}'")
    for argument in arguments:
        if not argument.isidentifier() or keyword.iskeyword(argument) or argument == "self":
            raise InputError(f"tools: {name}: TRL cannot describe an argument named '{argument}'")

    async def call(self: Any, /, **given: Any) -> str:
        output: str = await self._step(name, given)
        return output

    call.__name__ = call.__qualname__ = name
    call.__doc__ = _docstring(function["description"], arguments)
    call.__annotations__ = {key: _annotation(part) for key, part in arguments.items()}
    required = function["parameters"].get("required", ())
    vars(call)["__signature__"] = _signature(call.__annotations__, required)
    return call


def _docstring(description: str, arguments: Mapping[str, Any]) -> str:
    described = ((key, part.get("description") or key) for key, part in arguments.items())
    lines = [f"    {key}: {' '.join(text.split())}" for key, text in described]
    return "\n".join([description, "", "Args:", *lines]) if lines else description


def _signature(annotations: Mapping[str, Any], required: list[str]) -> inspect.Signature:
    kind = inspect.Parameter
    parameters = (
        kind(key, kind.KEYWORD_ONLY, annotation=hint, default=kind.empty if key in required else "")
        for key, hint in annotations.items()
    )
    return inspect.Signature([kind("self", kind.POSITIONAL_ONLY), *parameters])


def _annotation(schema: Mapping[str, Any]) -> Any:
    if "enum" in schema:
        return Literal.__getitem__(tuple(schema["enum"]))
    if "anyOf" in schema:
        return reduce(operator.or_, map(_annotation, schema["anyOf"]))
    if schema.get("type") == "array":
        return list.__class_getitem__(_annotation(schema["items"])) if schema.get("items") else list
    return _TYPES.get(schema.get("type", ""), dict)
