"""A release folder: the candidates' files, and the record of decisions, which is its only state.

Any process may add a decision. The server follows the record, so it need not be up for that.
"""

import fcntl
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from envfarm.errors import FarmError, InputError
from envfarm.inputs import matching, validate
from envfarm.runs.disk import flush, to_json
from envfarm.runs.rows import mend, read_rows

FORMAT = 1

DECISIONS = "decisions.jsonl"
CANDIDATES = "candidates"
BASE = "base"
"""The id of the server's own `policy`, which serves until a candidate is promoted."""


class Stage(StrEnum):
    """Up to `PROMOTED`, in the order that a candidate takes them."""

    WAITING = "waiting"
    QUANTIZING = "quantizing"
    EVALUATING = "evaluating"
    TESTING = "testing"
    SHARING = "sharing"
    PROMOTED = "promoted"
    REJECTED = "rejected"
    """It failed a gate before the server loaded it."""
    ROLLED_BACK = "rolled_back"
    UNDECIDED = "undecided"
    """The evidence ran out before it showed either that it passes or that it fails."""
    SUPERSEDED = "superseded"


GATES = (Stage.QUANTIZING, Stage.EVALUATING, Stage.TESTING, Stage.SHARING)


class Check(BaseModel, frozen=True):
    """One measure of a candidate against the current model. With no upper bound, `high` is None."""

    measure: str
    verdict: Literal["pass", "fail", "open", "noted"]
    """What is `noted` decides nothing."""
    candidate: float
    current: float
    low: float
    high: float | None
    """The interval is of the candidate's figure less the current's, or of their ratio for times."""
    limit: float
    confidence: float
    samples: int
    current_samples: int


class _Versioned(BaseModel):
    format: int = FORMAT


class Decision(_Versioned):
    time: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    candidate: Annotated[str, matching(r"[0-9]+-[\w.-]+", "a candidate's id")]
    stage: Stage
    """Where the candidate is from now on."""
    reason: str
    against: str | None = None
    """The current model at the time."""
    evidence: list[Check] = Field(default_factory=list)


class Standing:
    """What the decisions add up to."""

    def __init__(self, folder: Path, decisions: Iterable[Decision]) -> None:
        self.folder = folder
        self.decisions = list(decisions)
        self.latest = {decision.candidate: decision for decision in self.decisions}
        """By candidate, the oldest first."""
        self.fates = {id_: decision.stage for id_, decision in self.latest.items()}
        self.promoted = [BASE, *self.at(Stage.PROMOTED)]
        self.current = self.promoted[-1]

    def at(self, *stages: Stage) -> list[str]:
        return [id_ for id_, stage in self.fates.items() if stage in stages]

    @property
    def is_settled(self) -> bool:
        return not self.at(Stage.WAITING, *GATES)

    def home(self, id_: str) -> Path:
        return self.folder / CANDIDATES / id_

    def checkpoint(self, id_: str) -> Path | None:
        """As it was handed over. None for the base."""
        return None if id_ == BASE else self.home(id_) / "model"


def standing(release_dir: Path) -> Standing:
    """A folder that is not there yet has no decisions."""
    path = release_dir / DECISIONS
    rows = read_rows(path) if path.exists() else ()
    return Standing(release_dir, (_decision(row, place) for place, row in rows))


def _decision(row: object, place: str) -> Decision:
    if (version := validate(_Versioned, row, place).format) > FORMAT:
        raise InputError(f"{place}: format: {version} needs a newer envfarm")
    return validate(Decision, row, place)


@contextmanager
def deciding(release_dir: Path) -> Iterator[tuple[Standing, list[Decision]]]:
    """What the block adds to the list is on disk at its end, and nobody decides meanwhile."""
    path, made = release_dir / DECISIONS, list[Decision]()
    with changing(release_dir), path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        mend(path)
        yield standing(release_dir), made
        file.write("".join(to_json(decision.model_dump()) for decision in made))
        file.flush()
        flush([path, release_dir])


@contextmanager
def changing(release_dir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = (error.strerror or str(error)).lower()
        raise FarmError(f"{error.filename or release_dir}: {cause}") from error
