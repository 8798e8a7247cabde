"""What a conversation needs of whatever samples its tokens: the embedded sampler, or engines."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, ParamSpec, Protocol, TypeVar

from envfarm.config import Sampling
from envfarm_trainer.completion import Completion

if TYPE_CHECKING:
    from envfarm_trainer.chat import ChatFormat

P = ParamSpec("P")
T = TypeVar("T")


class TokenSource(Protocol):
    """Each of its failures is a `PolicyError`."""

    @property
    def sampling(self) -> Sampling: ...

    @property
    def chat(self) -> "ChatFormat":
        """Use it only through `call`."""

    @property
    def routed_layers(self) -> int:
        """0 if completions get no routes."""

    @property
    def vocabulary(self) -> int:
        """The model takes the ids below this."""

    @property
    def embedded(self) -> bool:
        """Only then may a completion have a `matcher` or `alternatives`."""

    def context_tokens(self, at_most: int) -> int: ...

    async def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs something that uses the tokenizer, in its thread."""

    async def complete(self, completion: Completion) -> None:
        """Returns once the completion is done."""

    def release(self, rollout: Hashable) -> None:
        """The rollout has ended, so nothing need be kept for it."""
