"""Groups of multi-turn rollouts, with lengths set beforehand so that all sides do equal work."""

import argparse
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from math import exp, log
from random import Random

Range = tuple[int, int]


@dataclass(frozen=True)
class Shape:
    """Lengths in tokens are drawn log-uniformly from their ranges."""

    groups: int
    system: int
    instruction: Range
    turns: Range
    said: Range
    heard: Range
    group_size: int = 4


# The harness's system prompt and tool schemas are about 1,000 tokens.
AGENT = Shape(2, system=1000, instruction=(60, 200), turns=(3, 5), said=(20, 100), heard=(20, 400))
# A read, an edit and a submit, of about 110 tokens in all, with no system prompt.
DEMO = Shape(8, system=0, instruction=(10, 16), turns=(3, 3), said=(6, 24), heard=(10, 45))


@dataclass
class Turn:
    heard: list[int]
    length: int
    said: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


Rollout = list[Turn]


def rollouts(shape: Shape, encode: Callable[[str], list[int]]) -> list[Rollout]:
    random, corpus = Random(0), encode(inspect.getsource(argparse))

    def length(span: Range) -> int:
        return round(exp(random.uniform(log(span[0]), log(span[1]))))

    def text(tokens: int) -> list[int]:
        start = int(random.random() * (len(corpus) - tokens))
        return corpus[start : start + tokens]

    def rollout(prompt: list[int]) -> Rollout:
        outputs = [text(length(shape.heard)) for _ in range(random.randint(*shape.turns) - 1)]
        return [Turn(heard, length(shape.said)) for heard in (prompt, *outputs)]

    system = text(shape.system)
    prompts = [system + text(length(shape.instruction)) for _ in range(shape.groups)]
    return [rollout(prompt) for prompt in prompts for _ in range(shape.group_size)]


def context(rollout: Rollout, number: int) -> list[int]:
    """All that comes before the tokens of that turn."""
    earlier = [token for turn in rollout[:number] for token in turn.heard + turn.said]
    return earlier + rollout[number].heard
