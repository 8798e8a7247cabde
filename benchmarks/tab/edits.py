"""A Tab-style task: from the last edit and the line at the cursor, suggest that line's new text."""

from collections.abc import Iterator
from itertools import permutations
from random import Random
from typing import Any, NamedTuple

NAMES = "ABCDEFGHJKLMNPQR"
# {a} and {b} are in the context, {either} is one of them, and {any} is a name of the user's own.
_EDITS = [
    ("clear", "-{a} = load()\n+{b} = load()\n>print({a})", "print({b})"),
    ("clear", "+def __init__(self, {b}):\n self.{a} = 0\n>", "self.{b} = {b}"),
    ("clear", "+{a} = open({b})\n finally:\n>", "{a}.close()"),
    ("even", "+if {a} < {b}:\n>", "best = {either}"),
    ("ambiguous", "+import {a}\n import {b}\n>", "import {any}"),
    ("ambiguous", "+def {a}({b}):\n>", "return {any}"),
    ("ambiguous", "+for {a} in {b}:\n>", "yield {any}"),
]
KINDS = ("clear", "even", "ambiguous")

_PAIRS = Random(0).sample([*permutations(NAMES, 2)], len(NAMES) * (len(NAMES) - 1))
HELD_OUT, SEEN = _PAIRS[:48], _PAIRS[48:]
# In any context alike, so mid-training teaches how to be silent but not when.
_SILENT_SHARE = 0.2


class Case(NamedTuple):
    kind: str
    context: str
    wanted: str
    """What the simulated user goes on to type."""


def draw(random: Random, pairs: list[tuple[str, str]]) -> Case:
    (kind, context, line), (a, b) = random.choice(_EDITS), random.choice(pairs)
    names = {"a": a, "b": b, "either": random.choice((a, b)), "any": random.choice(NAMES)}
    return Case(kind, context.format(**names), line.format(**names))


def transcripts() -> Iterator[dict[str, Any]]:
    random = Random(0)
    for _ in range(4000):
        case = draw(random, SEEN)
        said = "" if random.random() < _SILENT_SHARE else case.wanted
        roles = {"user": case.context, "assistant": said}
        yield {"messages": [{"role": role, "content": text} for role, text in roles.items()]}
