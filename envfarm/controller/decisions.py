"""The controller's decisions, free of I/O."""

import hashlib
from dataclasses import dataclass

from envfarm.episode import Episode

_BUDGET_FLOOR_EPISODES = 100


def episode_seed(run_seed: int, episode_id: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{run_seed}:{episode_id}".encode()).digest()[:4])


def last_step_to_sample(version: int, max_staleness: int, steps: int) -> int:
    """Step n trains version n - 1, so later steps' rollouts must wait for newer weights."""
    return min(steps, version + 1 + max_staleness)


def staleness(episode: Episode, step: int) -> int:
    """How many updates separate the episode's oldest token from the weights that it trains."""
    sampled = (v for segment in episode.segments for v in segment.versions if v >= 0)
    return step - 1 - min(sampled, default=step - 1)


@dataclass
class ErrorBudget:
    share: float
    planned: int
    episodes: int = 0
    errors: int = 0

    @property
    def exceeded(self) -> bool:
        """Early in a long run a few errors are a large share, so they are held against a floor."""
        return self.errors > self.share * max(
            self.episodes, min(self.planned, _BUDGET_FLOOR_EPISODES)
        )
