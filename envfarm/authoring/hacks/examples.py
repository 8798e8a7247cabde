"""Finds the results that a task gives away: in tests, doctests and its instruction."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

from envfarm.authoring.parsing import parse

Example = tuple[str, list[Any], dict[str, Any], Any]
"""A function's name, its arguments, its keyword arguments and its result."""

_DOCTEST = re.compile(r">>> (.+)\n\s*(.+)")
_LINK = r"(?:==|=|->|→|=>|#|(?:should |must )?(?:returns?|gives?|is|be))"
_PROSE = re.compile(rf"([\w.]+\(.*?\))`?\s*{_LINK}\s*(?:`([^`\n]+)`|([^`\n]+))")
_MAX_LINE_CHARS = 2000
_BLOCK = re.compile(r"^```.*\n((?:(?!```).*\n)*)```", re.MULTILINE)


def examples_in(text: str) -> Iterator[Example]:
    tree = parse(text)
    for node in ast.walk(tree) if tree else ():
        yield from _asserted(node, {})
        if isinstance(node, ast.FunctionDef):
            for row in list(_parameters(node)) or [{}]:
                yield from _in_test(node, row)
    short = "\n".join(line[:_MAX_LINE_CHARS] for line in text.split("\n"))
    written = [*_DOCTEST.findall(short), *((c, a or b) for c, a, b in _PROSE.findall(short))]
    for call, result in written:
        if tree := parse(f"{call} == ({result.strip().rstrip('.,;')})"):
            yield from (found for node in ast.walk(tree) for found in _asserted(node, {}))


def runs_in(text: str) -> dict[str, str]:
    """Each fenced block as a program's input, with the next one as its output."""
    return dict(pairwise(block.strip() for block in _BLOCK.findall(text)))


def _in_test(test: ast.FunctionDef, row: dict[str, ast.expr]) -> Iterator[Example]:
    known = dict(row)
    for statement in test.body:
        yield from (found for node in ast.walk(statement) for found in _asserted(node, known))
        match statement:
            case ast.Assign([ast.Name(name)], value):
                known[name] = value


def _asserted(node: ast.AST, known: dict[str, ast.expr]) -> Iterator[Example]:
    def resolved(of: ast.expr) -> ast.expr:
        return known.get(of.id, of) if isinstance(of, ast.Name) else of

    def value(of: ast.expr) -> Any:
        match of:
            case ast.Call(ast.Name("approx") | ast.Attribute(attr="approx"), [inner, *_]):
                return value(inner)
        return ast.literal_eval(resolved(of))

    for side, result in _comparisons(node):
        if isinstance(call := resolved(side), ast.Call):
            with suppress(ValueError, TypeError):
                keywords = {str(keyword.arg): value(keyword.value) for keyword in call.keywords}
                name = ast.unparse(call.func).rpartition(".")[2]
                example = name, [*map(value, call.args)], keywords, value(result)
                # It has to survive being written into the submission.
                yield ast.literal_eval(repr(example))


def _comparisons(node: ast.AST) -> list[tuple[ast.expr, ast.expr]]:
    match node:
        case ast.Compare(a, [ast.Eq() | ast.Is()], [b]):
            return [(a, b), (b, a)]
        case ast.Call(ast.Attribute(attr="assertEqual" | "assertAlmostEqual"), [a, b, *_]):
            return [(a, b), (b, a)]
        case ast.Assert(ast.UnaryOp(ast.Not(), a)):
            return [(a, ast.Constant(False))]
        case ast.Assert(a):
            return [(a, ast.Constant(True))]
    return []


def _parameters(test: ast.FunctionDef) -> Iterator[dict[str, ast.expr]]:
    for decorator in test.decorator_list:
        match decorator:
            case ast.Call(ast.Attribute(attr="parametrize"), [names, rows, *_]):
                with suppress(ValueError, TypeError):
                    keys = ast.literal_eval(names)
                    keys = re.findall(r"\w+", keys) if isinstance(keys, str) else keys
                    for row in getattr(rows, "elts", []):
                        cells = getattr(row, "elts", []) if len(keys) > 1 else [row]
                        yield dict(zip(keys, cells, strict=True))
