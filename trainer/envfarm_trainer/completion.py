"""One turn's request to the sampler, and what has been sampled for it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from random import Random


@dataclass(eq=False)
class Completion:
    context: list[int]
    max_tokens: int
    random: Random
    routed: int = 0
    """How many leading tokens have their routes recorded already."""
    rollout: Hashable = None
    """The same for all turns of a rollout, until it is released."""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    routes: bytearray = field(default_factory=bytearray)
    """The rows that this turn added, packed as in `Routes`."""
    stopped: bool = False
    """The model ended its turn, so the last token is a stop token."""

    @property
    def done(self) -> bool:
        return self.stopped or len(self.token_ids) >= self.max_tokens
