"""An in-memory cache in front of a slow asynchronous backend."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class AsyncCache(Generic[Value]):
    def __init__(self, loader: Callable[[str], Awaitable[Value]]) -> None:
        self._loader = loader
        self._loads: dict[str, asyncio.Task[Value]] = {}

    async def get(self, key: str) -> Value:
        if key not in self._loads:
            self._loads[key] = asyncio.create_task(self._load(key))
        return await asyncio.shield(self._loads[key])

    def invalidate(self, key: str) -> None:
        self._loads.pop(key, None)

    async def _load(self, key: str) -> Value:
        try:
            return await self._loader(key)
        except BaseException:
            # After an invalidation, the entry may belong to a newer load.
            if self._loads.get(key) is asyncio.current_task():
                del self._loads[key]
            raise
