"""Evaluates a parsed query against a document."""

from query import Node


def matches(node: Node, document: str) -> bool:
    kind, *operands = node
    if kind == "term":
        return operands[0].casefold() in document.casefold()
    if kind == "not":
        return not matches(operands[0], document)
    combine = all if kind == "and" else any
    return combine(matches(operand, document) for operand in operands)
