"""Plants bugs and deletes bodies. libcst keeps every other byte, so nothing marks the place."""

import ast
import random
from collections.abc import Container, Iterator
from contextlib import suppress
from functools import lru_cache, partial

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from envfarm.authoring.synthesis.candidates import Candidate, Draft, Method, Rejection, in_turn
from envfarm.authoring.synthesis.functions import Function, statements
from envfarm.authoring.synthesis.operators import OPERATORS

_LEAST_DELETED_NODES = 12
# A change to one of these is only to a type, or to the wording of a message.
_LEFT_ALONE = cst.Annotation | cst.Decorator | cst.Raise | cst.Assert | cst.FormattedString


class _Module:
    def __init__(self, source: bytes) -> None:
        self.tree = cst.parse_module(source)
        self.places = MetadataWrapper(self.tree, unsafe_skip_copy=True).resolve(PositionProvider)
        definitions = (node for node in self.places if isinstance(node, cst.FunctionDef))
        self.definitions = {self.places[node].start.line: node for node in definitions}


_module = lru_cache(maxsize=256)(_Module)


def planted(
    function: Function, source: bytes, covered: Container[int], seed: int
) -> Iterator[Draft]:
    """Every slip on a line that a test runs, taking the operators in turn."""
    with suppress(cst.ParserSyntaxError, RecursionError):
        module, chance = _module(source), random.Random(f"{seed} {function.path} {function.name}")
        nodes = list(_reached(module, module.definitions[function.node.lineno], covered))
        names = chance.sample(list(OPERATORS), len(OPERATORS))
        yield from in_turn(_slips(function, module, nodes, name, chance) for name in names)


def _reached(module: _Module, node: cst.CSTNode, covered: Container[int]) -> Iterator[cst.CSTNode]:
    if isinstance(node, cst.SimpleStatementLine | cst.If | cst.For | cst.While):
        place = module.places[node]
        if not any(line in covered for line in range(place.start.line, place.end.line + 1)):
            return
    if not isinstance(node, _LEFT_ALONE):
        yield node
        for child in node.children:
            yield from _reached(module, child, covered)


def _slips(
    function: Function, module: _Module, nodes: list[cst.CSTNode], name: str, chance: random.Random
) -> Iterator[Draft]:
    kind, operator = OPERATORS[name]
    slips: list[tuple[cst.CSTNode, cst.CSTNode]] = []
    for node in nodes:
        # libcst refuses a change that runs two words together.
        with suppress(cst.CSTValidationError):
            slips += ((node, new) for new in (operator(node) if isinstance(node, kind) else ()))
    for number in chance.sample(range(len(slips)), len(slips)):
        make = partial(_candidate, Method.PLANT, function, module, *slips[number], name)
        yield Draft(f"plant:{function.path}:{function.lines.start}:{name}:{number}", make)


def deleted(function: Function, source: bytes) -> Iterator[Draft]:
    """The function with only its signature and docstring, unless it is too small to ask for."""
    body = statements(function.node)
    if sum(1 for statement in body for _ in ast.walk(statement)) < _LEAST_DELETED_NODES:
        return
    with suppress(cst.ParserSyntaxError, RecursionError):
        module = _module(source)
        block = module.definitions[function.node.lineno].body
        stub = [cst.parse_statement("raise NotImplementedError")]
        if isinstance(block, cst.IndentedBlock):
            docstring = block.body[: len(function.node.body) - len(body)]
            new = block.with_changes(body=[*docstring, *stub], footer=())
        else:
            new = cst.IndentedBlock(stub)
        make = partial(_candidate, Method.DELETE, function, module, block, new)
        yield Draft(f"delete:{function.path}:{function.lines.start}", make)


def _candidate(
    method: Method,
    function: Function,
    module: _Module,
    old: cst.CSTNode,
    new: cst.CSTNode,
    operator: str = "",
) -> Candidate:
    try:
        source = cst.ensure_type(module.tree.deep_replace(old, new), cst.Module).bytes
    except (cst.CSTValidationError, RecursionError):
        return Candidate(method, {}, rejection=Rejection.SYNTAX)
    tags = (f"operator:{operator}",) if operator else ()
    return Candidate(method, {function.path: source}, (function,), tags)
