"""Finds the calls whose results a task gives away: in tests, doctests and its instruction."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from envfarm.authoring.briefing import parse

Example = tuple[str, list[Any], dict[str, Any], Any]
"""A function's name, its arguments, its keyword arguments and its result."""

_DOCTEST = re.compile(r">>> (.+)\n\s*(.+)")
_LINK = r"(?:==|=|->|→|=>|#|(?:should |must )?(?:returns?|gives?|is|be))"
_PROSE = re.compile(rf"([\w.]+\(.*?\))`?\s*{_LINK}\s*(?:`([^`\n]+)`|([^`\n]+))")
_MAX_LINE_CHARS = 2000


def examples_in(text: str) -> Iterator[Example]:
    tree = parse(text)
    for node in ast.walk(tree) if tree else ():
        yield from _asserted(node, {})
        if isinstance(node, ast.FunctionDef):
            for row in _parameters(node):
                yield from (found for inner in ast.walk(node) for found in _asserted(inner, row))
    short = "\n".join(line[:_MAX_LINE_CHARS] for line in text.split("\n"))
    written = [*_DOCTEST.findall(short), *((c, a or b) for c, a, b in _PROSE.findall(short))]
    for call, result in written:
        if tree := parse(f"{call} == ({result.strip().rstrip('.,;')})"):
            yield from (found for node in ast.walk(tree) for found in _asserted(node, {}))


def _asserted(node: ast.AST, known: dict[str, Any]) -> Iterator[Example]:
    def value(of: ast.expr) -> Any:
        return known[of.id] if isinstance(of, ast.Name) else ast.literal_eval(of)

    for call, result in _comparisons(node):
        if isinstance(call, ast.Call):
            with suppress(ValueError, KeyError, TypeError):
                keywords = {str(keyword.arg): value(keyword.value) for keyword in call.keywords}
                name = ast.unparse(call.func).rpartition(".")[2]
                example = name, [*map(value, call.args)], keywords, value(result)
                # It has to survive being written into the submission.
                yield ast.literal_eval(repr(example))


def _comparisons(node: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    match node:
        case ast.Compare(a, [ast.Eq() | ast.Is()], [b]):
            return [(a, b), (b, a)]
        case ast.Call(ast.Attribute(attr="assertEqual"), [a, b, *_]):
            return [(a, b), (b, a)]
        case ast.Assert(ast.UnaryOp(ast.Not(), a)):
            return [(a, ast.Constant(False))]
        case ast.Assert(a):
            return [(a, ast.Constant(True))]
    return []


def _parameters(test: ast.FunctionDef) -> Iterator[dict[str, Any]]:
    for decorator in test.decorator_list:
        match decorator:
            case ast.Call(ast.Attribute(attr="parametrize"), [names, rows, *_]):
                with suppress(ValueError, TypeError):
                    keys = ast.literal_eval(names)
                    keys = re.findall(r"\w+", keys) if isinstance(keys, str) else keys
                    for row in ast.literal_eval(rows):
                        yield dict(zip(keys, row if len(keys) > 1 else [row], strict=True))
