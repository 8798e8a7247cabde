"""The order in which training sees its data."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import TypeVar

T = TypeVar("T")


def shuffled_epochs(items: Sequence[T], seed: int) -> Iterator[T]:
    random = Random(seed)
    while True:
        yield from random.sample(items, len(items))
