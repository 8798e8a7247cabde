"""What the engine needs of a way to run its model."""

from collections.abc import Hashable, Sequence
from typing import Protocol

from torch import Tensor

from envfarm_trainer.completion import Completion


class Decoder(Protocol):
    prefill_tokens: int
    """The most that a pass reads of contexts. A change holds from the next `forget`."""

    def advance(self, turns: Sequence[Completion]) -> tuple[list[Completion], Tensor]:
        """Runs one forward pass for these turns, which are in order of arrival.

        Returns those that it has read to their end, with their routes recorded, and the logits of
        their next tokens. Each of them must get that token, or leave, before the next pass.
        """

    def release(self, rollout: Hashable) -> None: ...

    def forget(self) -> None:
        """Drops the cache, as is needed after a change of weights or a failed pass."""
