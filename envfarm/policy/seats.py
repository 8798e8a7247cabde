"""One rank of a trainer whose ranks a cluster has placed, each in a process of its own."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from envfarm.policy.learning import Trainer


@dataclass(frozen=True)
class Seat:
    rank: int
    environment: dict[str, str]
    """What torchrun would set: `RANK`, `LOCAL_RANK`, `MASTER_ADDR` and the like."""
    listener: int | None
    """For the first rank, the descriptor of a socket that listens at `MASTER_PORT`."""


@runtime_checkable
class SeatedTrainer(Trainer, Protocol):
    """Every rank gets every call, in the same order. Only the first rank's results count."""

    def take_seat(self, seat: Seat) -> None:
        """Called before `open`. It then starts that rank alone."""
