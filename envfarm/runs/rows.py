"""The run directory's layout, and the rows of `episodes.jsonl`."""

from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from envfarm.episode import Status, Stop
from envfarm.inputs import read_jsonl, validate

FORMAT = 1

RUN = "run.json"
EPISODES = "episodes.jsonl"
METRICS = "metrics.jsonl"
TRANSCRIPTS = "transcripts"
SUBMISSIONS = "submissions"
CHECKPOINTS = "checkpoints"
WEIGHTS = "weights"
REGRADES = "regrades"


class Phase(StrEnum):
    EVAL = "eval"
    TRAIN = "train"
    HELDOUT = "heldout"


class EpisodeRow(BaseModel):
    id: str
    task: str
    status: Status
    reward: float | None
    training_reward: float | None
    phase: Phase
    step: int | None
    group: str
    stop: Stop | None
    turns: int
    sampled_tokens: int
    retries: int
    error: str | None
    seconds: dict[str, float]


def read_episodes(run: Path) -> Iterator[EpisodeRow]:
    return (validate(EpisodeRow, row, place) for place, row in read_jsonl(run / EPISODES))


def read_metrics(run: Path) -> list[dict[str, Any]]:
    return [row for _, row in read_jsonl(run / METRICS)]
