"""Finds a module's functions and methods. One that is nested counts as part of the outer one."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field

from envfarm.authoring.parsing import parse

Definition = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Function:
    path: str
    name: str
    """With its classes, as in `Cache.get`."""
    lines: range
    """From its first decorator."""
    node: Definition = field(compare=False, repr=False)


def functions_in(path: str, source: bytes) -> list[Function]:
    return list(_within(module, path, "")) if (module := parse(source)) else []


def _within(parent: ast.AST, path: str, prefix: str) -> Iterator[Function]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, Definition):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            yield Function(path, prefix + node.name, range(first, (node.end_lineno or 0) + 1), node)
        elif isinstance(node, ast.ClassDef):
            yield from _within(node, path, f"{prefix}{node.name}.")
        elif not isinstance(node, ast.expr):
            yield from _within(node, path, prefix)


def statements(node: Definition) -> list[ast.stmt]:
    """The body, without its docstring."""
    return node.body[ast.get_docstring(node) is not None :]
