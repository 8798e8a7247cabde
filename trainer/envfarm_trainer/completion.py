"""One turn's request to the sampler, and what has been sampled for it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from random import Random
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from envfarm_trainer.decoding.prediction import Prediction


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
    temperature: float | None = None
    """In place of the config's. 0 takes the likeliest token, and gives log-probs as 1 does."""
    top_p: float = 1.0
    matcher: "LLMatcher | None" = None
    """Allows only some tokens. Like `top_p`, it leaves log-probs as they are."""
    alternatives: int = 0
    likeliest: list[list[tuple[int, float]]] = field(default_factory=list)
    """In each token's place, that many `alternatives` with their log-probs."""
    on_tokens: Callable[[], None] | None = None
    """Called on the event loop when there are more, while the sampler leaves this turn alone."""
    cut: bool = False
    """`on_tokens` has seen enough."""
    urgent: bool = False
    """It does not wait for other turns to share its first pass."""
    in_pieces: bool = False
    """Engines are asked for a few tokens at a time."""
    prediction: "Prediction | None" = None
    """The source of its guesses, in place of any draft model."""
    guess: list[int] = field(default_factory=list)
    """Tokens that may come next, which the next pass checks. They change only the speed."""

    @property
    def done(self) -> bool:
        return self.stopped or self.cut or len(self.token_ids) >= self.max_tokens
