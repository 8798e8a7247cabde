"""Parses what users type into the search box."""

from typing import Any

Node = tuple[Any, ...]


class QueryError(ValueError):
    def __init__(self, message: str, position: int) -> None:
        super().__init__(f"{message} at position {position}")
        self.position = position


def parse(text: str) -> Node:
    terms = [("term", word) for word in text.split()]
    if not terms:
        raise QueryError("expected a term", len(text))
    return terms[0] if len(terms) == 1 else ("and", *terms)
