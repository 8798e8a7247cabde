"""What `envfarm serve` needs of a policy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from envfarm.policy.protocol import Policy
from envfarm.policy.responder import Completer


@dataclass(frozen=True)
class Whereabouts:
    """Where newer weights may be, at this moment."""

    store: str
    checkpoint: tuple[int, Path] | None = None
    """A run's newest, after its version. It outlives the run's store."""


class Follower(Protocol):
    @property
    def version(self) -> int:
        """0 until it has loaded one."""

    async def catch_up(self, whereabouts: Whereabouts) -> None:
        """Loads the newest version, if it is new. Trouble with the store is only logged.

        Raises `InputError`, or `PolicyError` if the policy can serve no more.
        """

    async def close(self) -> None: ...


@runtime_checkable
class AnsweringPolicy(Protocol):
    async def responder(self) -> object:
        """Once it is open. Raises `InputError` if its answers could not be read."""


@runtime_checkable
class ServablePolicy(Policy, Protocol):
    @property
    def model(self) -> str: ...

    async def responder(self) -> Completer:
        """Once it is open."""

    def follower(self) -> Follower:
        """Before it is open."""
