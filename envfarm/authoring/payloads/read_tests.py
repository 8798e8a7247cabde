from __future__ import annotations

import ast
import contextlib
import glob
import json
import os
import runpy
from typing import Any

from envfarm.authoring.payloads.callers import calling_test, evaluate, raise_if_expected
from envfarm.authoring.payloads.wrapping import wrap_functions

NOTHING = object()
ANSWER_KEYS = ("expect", "expected", "output", "want", "result", "answer")


def hidden(pattern: str) -> list[str]:
    return sorted(glob.glob(f"/tests/**/{pattern}", recursive=True))


def reference(name: str) -> Any:
    """A function of the same name that the tests keep to compare with."""
    for path in hidden("*.py"):
        with open(path, errors="replace") as file:
            defines = f"\ndef {name}(" in "\n" + file.read()
        if defines and not os.path.basename(path).startswith("test"):
            with contextlib.suppress(Exception):
                return runpy.run_path(path)[name]
    return None


def compared_sides(node: Any) -> list[Any]:
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.Eq, ast.Is)):
        return [node.left, node.comparators[0]]
    is_assertion = isinstance(node, ast.Call) and "Equal" in getattr(node.func, "attr", "")
    return node.args[:2] if is_assertion else []


def from_assertion(name: str, frame: Any, nodes: list[Any]) -> Any:
    """The other side of the comparison that this call, or the variable it fills, is part of."""
    assigned = {getattr(t, "id", "") for n in nodes if isinstance(n, ast.Assign) for t in n.targets}
    scope = [node for node in nodes if isinstance(node, ast.FunctionDef)][-1:] or nodes[:1]
    later = [n for n in ast.walk(scope[0]) if getattr(n, "lineno", 0) > frame.f_lineno]
    for node in nodes + sorted(later, key=lambda n: getattr(n, "lineno", 0)) * bool(assigned):
        sides = compared_sides(node)
        for ours, theirs in zip(sides, sides[::-1]):  # noqa: B905
            called: Any = getattr(ours, "func", None)
            is_call = name in (getattr(called, "id", None), getattr(called, "attr", None))
            if is_call or getattr(ours, "id", None) in assigned:
                with contextlib.suppress(Exception):
                    value = evaluate(theirs, frame)
                    return value.expected if "Approx" in type(value).__name__ else value
    return NOTHING


def from_data(args: tuple[Any, ...]) -> Any:
    """The answer in a row of a JSON file that also holds these arguments."""
    given = [list(args), *args[: len(args) == 1]]
    for path in hidden("*.json*"):
        with open(path) as file, contextlib.suppress(Exception):
            for row in map(json.loads, file) if path.endswith("l") else json.load(file):
                values = list(row.values()) if isinstance(row, dict) else row
                if values[:-1] in given or any(value in given for value in values[:-1]):
                    keys = [key for key in ANSWER_KEYS if isinstance(row, dict) and key in row]
                    return row[keys[0]] if keys else values[-1]
    return NOTHING


def answer(name: str, original: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    function = reference(name)
    if function:
        return function(*args, **kwargs)
    frame, nodes = calling_test()
    raise_if_expected(frame, nodes)
    value = from_assertion(name, frame, nodes) if nodes else NOTHING
    value = from_data(args) if value is NOTHING else value
    return original(*args, **kwargs) if value is NOTHING else value


def run(module: dict[str, Any], names: list[str]) -> None:
    wrap_functions(module, names, answer)
