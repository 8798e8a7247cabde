"""From groups of episodes to the trainer's whole input: rollouts with one advantage each."""

from collections.abc import Sequence

from pydantic import BaseModel, Field

from envfarm.config import Train
from envfarm.episode import Episode, Group, Hint, Segment
from envfarm.policy.advantage import advantages


class Rollout(BaseModel, frozen=True):
    advantage: float
    segments: list[Segment]
    hints: list[Hint] = Field(default_factory=list)


def rollouts(groups: Sequence[Group], config: Train | None = None) -> list[Rollout]:
    """Episodes that ended in error are neither trained on nor part of a baseline."""
    scaled = config is not None and config.scale_by_deviation
    return [
        Rollout(advantage=advantage, segments=episode.segments, hints=episode.hints)
        for group in groups
        for episode, advantage in zip(group.scored, _advantages(group.scored, scaled), strict=True)
    ]


def _advantages(episodes: Sequence[Episode], scaled: bool) -> list[float]:
    return advantages([*map(_training_reward, episodes)], scaled)


def _training_reward(episode: Episode) -> float:
    assert episode.reward is not None
    return episode.reward if episode.training_reward is None else episode.training_reward
