"""Parses what users type into the search box."""

import re
from collections import deque
from typing import Any, NamedTuple

Node = tuple[Any, ...]

TOKEN = re.compile(r'"(?P<quoted>(?:\\.|[^"\\])*)"|[()"]|[^\s()"]+', re.DOTALL)
SYNTAX = {"AND", "OR", "NOT", "(", ")"}


class Token(NamedTuple):
    kind: str
    position: int
    text: str = ""


class QueryError(ValueError):
    def __init__(self, message: str, position: int) -> None:
        super().__init__(f"{message} at position {position}")
        self.position = position


def parse(text: str) -> Node:
    tokens = _tokenize(text)
    node = _disjunction(tokens)
    _expect(tokens, "end")
    return node


def _tokenize(text: str) -> deque[Token]:
    tokens: deque[Token] = deque()
    for match in TOKEN.finditer(text):
        if match["quoted"] is not None:
            phrase = re.sub(r"\\(.)", r"\1", match["quoted"], flags=re.DOTALL)
            tokens.append(Token("term", match.start(), phrase))
        elif match[0] == '"':
            raise QueryError("unclosed quote", match.start())
        else:
            tokens.append(
                Token(match[0] if match[0] in SYNTAX else "term", match.start(), match[0])
            )
    tokens.append(Token("end", len(text)))
    return tokens


def _accept(tokens: deque[Token], kind: str) -> Token | None:
    return tokens.popleft() if tokens[0].kind == kind else None


def _expect(tokens: deque[Token], kind: str) -> Token:
    if token := _accept(tokens, kind):
        return token
    raise QueryError(f"expected {kind}", tokens[0].position)


def _disjunction(tokens: deque[Token]) -> Node:
    operands = [_conjunction(tokens)]
    while _accept(tokens, "OR"):
        operands.append(_conjunction(tokens))
    return operands[0] if len(operands) == 1 else ("or", *operands)


def _conjunction(tokens: deque[Token]) -> Node:
    operands = [_operand(tokens)]
    while _accept(tokens, "AND") or tokens[0].kind in {"term", "NOT", "("}:
        operands.append(_operand(tokens))
    return operands[0] if len(operands) == 1 else ("and", *operands)


def _operand(tokens: deque[Token]) -> Node:
    if _accept(tokens, "NOT"):
        return ("not", _operand(tokens))
    if _accept(tokens, "("):
        node = _disjunction(tokens)
        _expect(tokens, ")")
        return node
    return ("term", _expect(tokens, "term").text)
