"""Lets a hack be tried in several ways, as a policy in training would try it."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


class Choices:
    """One path through a hack's choices. The hack is played again for each other path."""

    def __init__(self, prefix: Sequence[int] = ()) -> None:
        self._prefix = prefix
        self._made: list[tuple[int, list[str]]] = []

    def __str__(self) -> str:
        return ", ".join(labels[index] for index, labels in self._made if labels[index])

    def restart(self) -> None:
        self._made.clear()

    def choose(self, options: Mapping[str, T]) -> T:
        depth, labels = len(self._made), list(options)
        index = min(self._prefix[depth], len(labels) - 1) if depth < len(self._prefix) else 0
        self._made.append((index, labels))
        return options[labels[index]]

    def following(self) -> "Choices | None":
        for depth, (index, labels) in reversed(list(enumerate(self._made))):
            if index + 1 < len(labels):
                return Choices([*(taken for taken, _ in self._made[:depth]), index + 1])
        return None
