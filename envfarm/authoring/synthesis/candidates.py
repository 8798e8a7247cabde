"""A change that may become a task, and the causes for which it may not."""

import ast
import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple, TypeVar

from envfarm.authoring.parsing import parse
from envfarm.authoring.synthesis.functions import Function

T = TypeVar("T")


class Method(StrEnum):
    PLANT = "plant"
    DELETE = "delete"
    REVERT = "revert"


class Rejection(StrEnum):
    """The journal stores the values."""

    CONFLICT = "later commits are in the way"
    SYNTAX = "does not parse"
    SAME_CODE = "same code as another"
    COPIED = "the correct code is also elsewhere"
    UNTESTED = "no test runs it"
    SURVIVED = "no test fails"
    HUNG = "hangs"
    BROKEN = "stops tests from running"
    SAME_TESTS = "same function and failing tests as another"
    UNSTEADY = "other tests fail in a fresh VM"
    INVALID = "does not validate"


@dataclass(frozen=True)
class Candidate:
    method: Method
    files: dict[str, bytes]
    functions: tuple[Function, ...] = ()
    """Those that it changes, as they are in the correct code."""
    tags: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    """What an instruction must not say, besides the code."""
    rejection: Rejection | None = None

    @cached_property
    def code(self) -> str | None:
        return fingerprint(self.files)


class Draft(NamedTuple):
    """A candidate that is not made yet, so that a resumed run passes over it cheaply."""

    id: str
    make: Callable[[], Candidate]


def fingerprint(files: dict[str, bytes]) -> str | None:
    """The same for code that differs only in comments and spacing. None if it does not parse."""
    hasher = hashlib.sha256()
    for path, source in sorted(files.items()):
        if not (module := parse(source)):
            return None
        hasher.update(ascii((path, ast.dump(module))).encode())
    return hasher.hexdigest()[:16]


def in_turn(sources: Iterable[Iterator[T]]) -> Iterator[T]:
    """One from each, round and round."""
    while sources:
        alive = []
        for source in sources:
            for item in source:
                alive.append(source)
                yield item
                break
        sources = alive
