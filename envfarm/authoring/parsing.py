"""Parses Python that others wrote."""

import ast
import warnings


def parse(source: str | bytes) -> ast.Module | None:
    """None for a file that this Python cannot read."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
