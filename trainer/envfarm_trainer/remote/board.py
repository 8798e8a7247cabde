"""What a run asks of all its engines, and a way to wait for any of it, or of them, to change."""

from dataclasses import dataclass
from pathlib import Path

from envfarm.policy.watched import Watched


@dataclass
class Board(Watched):
    model: str | None
    """What each engine must say that it serves. None if the config names the model."""
    version: int = 0
    folder: Path | None = None
    """That version's checkpoint. None in an evaluation, which leaves the weights alone."""
    context_tokens: int | None = None
    """Set once the engines have started. One that joins later must have as much."""
    fatal: Exception | None = None
