"""The interface to training code, which the core reaches through entry points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from envfarm.config import Sampling, Train
from envfarm.episode import Group, Segment
from envfarm.policy.protocol import Feed as Feed
from envfarm.policy.protocol import TrainablePolicy


@dataclass(frozen=True)
class TrainerSetup:
    model: str
    config: Train
    seed: int
    store: str
    """The folder or fsspec URL, this run's alone, through which weights travel to the policy."""
    sampling: Sampling = field(default_factory=Sampling)
    checkpoint: Path | None = None
    """What `save` wrote, to go on from."""
    version: int = 0
    """The steps taken before that checkpoint."""
    model_name: str | None = None
    """What the user calls the model, if `model` is a node's copy of it."""
    skips_mismatch: bool = False
    """A step over `max_mismatch_kl` is reported as skipped, where it would be an error."""


class Trainer(Protocol):
    """Made as `Class(setup)`. Fails with `TrainerError`, or `InputError` on a bad model."""

    async def open(self) -> None: ...

    async def close(self) -> None:
        """Safe to call even if `open` failed or never ran."""

    async def publish(self, feed: Feed) -> None:
        """Puts the present version in the store, and from now on each new one."""

    async def reference_kl(self, rollouts: Sequence[Sequence[Segment]]) -> list[float]:
        """For each, the sum over its sampled tokens of log(sampler / model as the run began)."""

    async def step(self, groups: Sequence[Group]) -> dict[str, float]:
        """Makes one update and returns its metrics, with `mismatch_kl` among them.

        It publishes the next version before it returns, even if no group had anything to teach.
        """

    async def save(self, directory: Path) -> None:
        """Writes a checkpoint to resume from, which transformers loads too: whole or not at all."""


class EngineScorer(Protocol):
    """What inference engines are checked against."""

    @property
    def replays_routes(self) -> bool: ...

    async def logprobs(self, segments: Sequence[Segment], version: int) -> list[float] | None:
        """Of the sampled tokens, in order. None if the trainer has moved past that version."""


@runtime_checkable
class EngineTrainer(Trainer, EngineScorer, Protocol):
    """A trainer that inference engines can follow."""


@runtime_checkable
class EnginePolicy(TrainablePolicy, Protocol):
    """A policy whose weights are in other programs, which serve only once they are checked."""

    def follow(self, trainer: EngineScorer, pool: str = "") -> None:
        """Called before `open`. No token is then sampled until weights have been loaded.

        `pool` names it among a cluster's pools. The trainer may then move on without it.
        """

    def metrics(self) -> dict[str, float]:
        """Of the last update."""


@runtime_checkable
class PooledPolicy(Protocol):
    """Copies that each load weights at their own pace, after `load_weights` has returned."""

    def draw_on(self, trainer: Trainer) -> None:
        """Called before `open`. It has the trainer publish again if the copies refuse a version."""


@dataclass(frozen=True)
class Corpus:
    """Mid-training data. A transcript is a list of chat messages in the OpenAI shape."""

    texts: list[str]
    transcripts: list[list[dict[str, Any]]]


class Midtrainer(Protocol):
    """Made as `Class(config)`, which is quick and raises `InputError` on bad settings."""

    async def train(self, corpus: Corpus, out: Path, on_step: Callable[[int, float], None]) -> None:
        """Reports each step, from 1, with its loss. Creates `out` whole or not at all."""
