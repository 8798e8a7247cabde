"""The run directory's layout, and the rows of `episodes.jsonl`."""

import json
import mmap
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from envfarm.episode import Status, Stop
from envfarm.errors import InputError
from envfarm.inputs import MAX_LINE_CHARS, too_long, unreadable, validate

FORMAT = 1

RUN = "run.json"
EPISODES = "episodes.jsonl"
METRICS = "metrics.jsonl"
TIMELINE = "timeline.jsonl"
TRANSCRIPTS = "transcripts"
SUBMISSIONS = "submissions"
PROMPTS = "prompts"
CHECKPOINTS = "checkpoints"
WEIGHTS = "weights"
REGRADES = "regrades"
SCRATCH = ".scratch"
LOCK = ".lock"


class Phase(StrEnum):
    EVAL = "eval"
    TRAIN = "train"
    HELDOUT = "heldout"


class Flag(StrEnum):
    """Why an episode is worth a look."""

    DISAGREEMENT = "disagreement"
    PROTECTED = "protected"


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
    task_digest: str | None = None
    scores: dict[str, float | None] = Field(default_factory=dict)
    flags: list[Flag] = Field(default_factory=list)


class _Step(BaseModel, strict=True):
    step: int
    reward_mean: float | None


def read_episodes(run: Path) -> Iterator[EpisodeRow]:
    return (validate(EpisodeRow, row, place) for place, row in read_rows(run / EPISODES))


def read_metrics(run: Path) -> list[dict[str, Any]]:
    return [row for place, row in read_rows(run / METRICS) if validate(_Step, row, place)]


def read_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """A last row that is cut short is being written, or its writer was killed."""
    try:
        with path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS), b""), 1):
                place = f"{path}:{number}"
                if len(line) >= MAX_LINE_CHARS:
                    raise too_long(place)
                if (row := _parse(line)) is not None:
                    yield place, row
                elif line.strip() and line.endswith(b"\n"):
                    raise InputError(f"{place}: not one JSON value on one line")
    except OSError as error:
        raise unreadable(path, error) from None


def _parse(line: bytes) -> Any:
    try:
        # Not pydantic's parser, which refuses the file names that are not UTF-8.
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def mend(path: Path) -> None:
    """Readies a file for more rows: a last one that is cut short goes."""
    if not path.stat().st_size:
        return
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = content.rfind(b"\n") + 1
        file.seek(end)
        if not (tail := file.read()):
            return
        if _parse(tail) is None:
            file.truncate(end)
        else:
            file.write(b"\n")
