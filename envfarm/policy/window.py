"""How a context is shared between turns and the summary that may end it."""

from dataclasses import dataclass, replace

from envfarm.errors import PolicyError


class NoRoom(PolicyError):
    """What the model was to hear leaves it no room to answer. The history is as it was before."""


@dataclass(frozen=True)
class Window:
    tokens: int
    turn_tokens: int
    summary_tokens: int = 0
    """0 if no summary can follow."""
    request_tokens: int = 0
    """What asking for the summary takes."""

    def for_opening(self, tokens: int) -> "Window":
        """A later context holds the opening, a summary, a turn and the next summary.

        The summary shrinks to fit. Under a quarter of its size, nothing is kept back for one.
        """
        longest = self._longest_summary
        fitting = (self.tokens - tokens - self._shortest_turn - self.request_tokens) // 2
        return replace(self, summary_tokens=min(fitting, longest) if 4 * fitting >= longest else 0)

    def turn_room(self, used: int) -> int:
        """The most that a turn may sample after `used` tokens."""
        if (room := self._free(used)) < self._shortest_turn:
            raise NoRoom(
                f"the prompt of {used} tokens leaves no room under limits.tokens"
                f" or the model's context ({self.tokens})"
            )
        return min(room, self.turn_tokens)

    def is_full(self, used: int) -> bool:
        return self._free(used) <= 0

    def summary_room(self, used: int) -> int:
        """The most that a summary may sample after `used` tokens, the request among them."""
        if (room := min(self.tokens - used, self._longest_summary)) < 1:
            raise NoRoom(f"{used} tokens leave no room for a summary in a context of {self.tokens}")
        return room

    def _free(self, used: int) -> int:
        return self.tokens - self._reserve - used

    @property
    def _reserve(self) -> int:
        return self._longest_summary + self.request_tokens if self.summary_tokens else 0

    @property
    def _longest_summary(self) -> int:
        return min(self.summary_tokens, max(self.tokens // 4, 1))

    @property
    def _shortest_turn(self) -> int:
        """With a summary to turn to, a turn is not begun only to be cut off."""
        return min(self.turn_tokens, max(self.tokens // 8, 1)) if self.summary_tokens else 1
