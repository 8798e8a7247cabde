"""Awaits an actor's answer as if the call were local."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from envfarm.errors import EnvfarmError, FarmError

T = TypeVar("T")


class ActorLost(FarmError):
    """It died, cannot be reached, or let its lease run out."""


async def call(ref: Any) -> Any:
    """Cancelling this cancels the actor's task. What that raises is raised here as itself."""
    try:
        return await ref
    except asyncio.CancelledError:
        if ray.is_initialized():
            ray.cancel(ref, recursive=False)
        raise
    except RayTaskError as failure:
        cause = failure.cause
        if isinstance(cause, RayError) or not isinstance(cause, Exception):
            raise ActorLost(_in_brief(cause)) from None
        if not isinstance(cause, EnvfarmError):
            cause.add_note(str(failure))  # Only its text has the node and the traceback.
        raise cause from None
    except RayError as error:
        raise ActorLost(_in_brief(error)) from None


async def within(seconds: float | None, work: Awaitable[T]) -> T:
    """Python 3.11's `wait_for` drops a cancellation that comes with the result, so loops go on."""
    async with asyncio.timeout(seconds):
        return await work


def _in_brief(error: BaseException) -> str:
    """Ray's messages list ids over many lines, and end with the cause."""
    if isinstance(error, ActorUnavailableError):
        return "it cannot be reached"
    lines = str(error).strip().splitlines()
    return lines[-1].strip().split(". ")[0][:300] if lines else type(error).__name__
