"""Tasks that never outlive their block. Unlike a TaskGroup, they raise errors as they are."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")


async def cancel_all(tasks: Iterable[asyncio.Future[Any]]) -> None:
    for task in (tasks := list(tasks)):
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@asynccontextmanager
async def running(*work: Awaitable[T]) -> AsyncIterator[list[asyncio.Future[T]]]:
    tasks: list[asyncio.Future[T]] = [asyncio.ensure_future(each) for each in work]
    try:
        yield tasks
    finally:
        await cancel_all(tasks)


async def first_of(*work: Awaitable[T]) -> T:
    """The outcome of the one that ends first. The others are cancelled."""
    async with running(*work) as tasks:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
