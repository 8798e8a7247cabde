"""A heap whose items can be moved and taken out."""

import heapq
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)
Rank = tuple[int, ...]


class Ranking(Generic[T]):
    """The lowest rank comes first, and among equals the item that has had it longest."""

    def __init__(self) -> None:
        self._entries: dict[T, tuple[Rank, int, T]] = {}
        self._heap: list[tuple[Rank, int, T]] = []
        self._serials = count()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, item: T) -> bool:
        return item in self._entries

    def __iter__(self) -> Iterator[T]:
        return iter(self._entries)

    def put(self, item: T, *rank: int) -> None:
        self._entries[item] = entry = rank, next(self._serials), item
        heapq.heappush(self._heap, entry)
        self._tidy()

    def discard(self, item: T) -> None:
        self._entries.pop(item, None)
        self._tidy()

    def first(self) -> T:
        return self._heap[0][2]

    def _tidy(self) -> None:
        """Outdated entries stay until they come first, or outnumber the others."""
        if len(self._heap) > 2 * len(self._entries):
            self._heap = list(self._entries.values())
            heapq.heapify(self._heap)
        while self._heap and self._entries.get(self._heap[0][2]) is not self._heap[0]:
            heapq.heappop(self._heap)
