"""The ways in which an engine fails. Each message begins with the engine's URL."""

from envfarm.errors import PolicyError


class Fault(PolicyError):
    """One request failed. Another try, or another engine, may do."""


class Cut(Fault):
    """The connection broke, or a proxy lost the engine."""


class Busy(Fault):
    """The engine is well, and asks for less work."""

    def __init__(self, message: str, wait: float | None) -> None:
        super().__init__(message)
        self.wait = wait


class Garbled(Fault):
    """The reply is not what was asked for."""


class Lost(Fault):
    """The engine is not there, or no longer holds the weights that it was given."""


class Unfit(Fault):
    """The engine was launched in a way that this run cannot use."""


class Mismatch(Unfit):
    """The engine's log-probs are wrong. This ends a training run."""
