"""An in-memory cache in front of a slow asynchronous backend."""

from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class AsyncCache(Generic[Value]):
    def __init__(self, loader: Callable[[str], Awaitable[Value]]) -> None:
        self._loader = loader
        self._values: dict[str, Value] = {}

    async def get(self, key: str) -> Value:
        if key not in self._values:
            self._values[key] = await self._loader(key)
        return self._values[key]

    def invalidate(self, key: str) -> None:
        self._values.pop(key, None)
