"""The `[realtime]` table: what a server records, and how `envfarm learn` trains on it."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from envfarm.config.base import Count, Name, Positive, Table

FEEDBACK_SECONDS = 600.0

Rating = Literal["accept", "reject", "up", "down"]

_Gain = Annotated[float, Field(gt=0, le=100)]
_Loss = Annotated[float, Field(ge=-100, lt=0)]


class Rewards(Table):
    """Silence earns 0."""

    accept: _Gain = 0.75
    reject: _Loss = -0.25
    up: _Gain = 1.0
    down: _Loss = -1.0
    unrated: Annotated[float, Field(ge=-100, le=100)] | None = None

    @property
    def break_even(self) -> float:
        """The chance of acceptance at which a suggestion earns as much as silence."""
        return -self.reject / (self.accept - self.reject)

    def of(self, rating: Rating | None, is_silent: bool) -> float | None:
        if rating:
            return float(getattr(self, rating))
        return 0.0 if is_silent else self.unrated


class RealtimeConfig(Table):
    dir: Name
    feedback_seconds: float = Field(default=FEEDBACK_SECONDS, gt=0, le=86400)
    keep_days: float = Field(default=7.0, gt=0, le=3650)
    max_mib: Count = 10240
    max_tokens: Count = 16384
    rewards: Rewards = Rewards()
    every_seconds: Positive = 3600.0
    min_answers: int = Field(default=1024, ge=2, le=10**6)
    max_answers: int = Field(default=16384, ge=2, le=10**6)
    batch_size: int = Field(default=256, ge=2, le=10**6)

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.min_answers > self.max_answers:
            raise ValueError("min_answers cannot be more than max_answers")
        return self
