"""Turns scores into a reward, and a reward into the one that training uses."""

import math
from collections.abc import Sequence

from envfarm.config import LengthPenalty
from envfarm.episode import Grade, Turn


def reward(grades: Sequence[Grade]) -> float:
    """The weighted mean of the scores, and 0 if a gate failed."""
    if any(map(closes_gate, grades)):
        return 0.0
    earned = sum(grade.weight * grade.score.value for grade in grades if grade.score)
    return earned / sum(grade.weight for grade in grades)


def closes_gate(grade: Grade) -> bool:
    return grade.gate and grade.score is not None and grade.score.value < 1


def length_penalty(turns: Sequence[Turn], settings: LengthPenalty) -> float:
    """((1 + kx)^(1-q) - 1) / (k(1-q)), in a form that stays exact as q nears 1."""
    x = sum(
        settings.per_turn
        + settings.per_tool_call * len(turn.tool_calls)
        + settings.per_token * turn.sampled_tokens
        for turn in turns
    )
    logarithm, power = math.log1p(settings.k * x), 1 - settings.q
    return (math.expm1(power * logarithm) / power if power else logarithm) / settings.k
