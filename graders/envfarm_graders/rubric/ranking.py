"""Ranks a group by comparing pairs, so that a prompt's size does not depend on the group's."""

from collections.abc import Mapping, Sequence
from random import Random

from envfarm.controller.concurrency import concurrently
from envfarm.policy.chat import PromptRefused
from envfarm_graders.rubric.evidence import Evidence
from envfarm_graders.rubric.judge import Judge
from envfarm_graders.rubric.replies import Verdict


def pairings(players: Sequence[int], rounds: int, seed: str) -> list[tuple[int, int]]:
    """In a shuffled circle, each meets those that follow it.

    So each is shown first exactly as often as second, and a judge's taste for a position cancels.
    """
    circle = Random(seed).sample(players, len(players))
    return [
        (player, circle[(place + step) % len(circle)])
        for step in range(1, min(rounds, len(circle) - 1) + 1)
        for place, player in enumerate(circle)
    ]


async def standings(
    judge: Judge, field: Mapping[int, Evidence], rounds: int, seed: str
) -> dict[int, Verdict]:
    """Each one's share of its comparisons. A field of one has no standings."""
    pairs = pairings([*field], rounds, seed)
    results = await concurrently(_compare(judge, field[a], field[b]) for a, b in pairs)
    shares: dict[int, list[float]] = {player: [] for player in field}
    notes: dict[int, str] = {}
    for (first, second), result in zip(pairs, results, strict=True):
        shares[first].append(result.value)
        shares[second].append(1 - result.value)
        notes.setdefault(first, result.reason)
    return {player: _standing(shares[player], note) for player, note in notes.items()}


async def _compare(judge: Judge, first: Evidence, second: Evidence) -> Verdict:
    if first == second:
        return Verdict(0.5, "the two are the same")
    try:
        return await judge.compare(first, second)
    except PromptRefused:
        # It read each of them alone, so neither is to blame more than the other.
        return Verdict(0.5, "the judge declined to compare the two")


def _standing(shares: Sequence[float], note: str) -> Verdict:
    record = f"won {sum(shares):.3g} of {len(shares)} comparisons"
    return Verdict(sum(shares) / len(shares), f"{record} (where it came first: {note})")
