"""What the sender needs of a tracker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from envfarm.config.tracking import Tracking
from envfarm.tracking.points import Point


@dataclass(frozen=True)
class Run:
    path: Path
    id: str
    config: dict[str, Any]


class Sink(Protocol):
    def __init__(self, settings: Tracking) -> None: ...

    def log_in(self) -> None:
        """Raises `InputError` if the user must act, and anything else if waiting may help."""

    def open(self, run: Run) -> tuple[int, str]:
        """The first position that the tracker lacks, and where the user finds the metrics."""

    def send(self, point: Point) -> None: ...

    def close(self, has_failed: bool) -> None:
        """Returns once the tracker has all that was sent."""
