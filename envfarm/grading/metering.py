"""Counts a grader's calls to VMs and models, and stops one that makes too many."""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cache
from typing import Any

from envfarm.farm import hangs
from envfarm.farm.snapshot import Snapshot
from envfarm.farm.vm import VM, ExecResult
from envfarm.grading.attempt import Attempt
from envfarm.grading.grader import Grader
from envfarm.policy.chat import ChatModel, Completion

_CALLS = {"VMs": 100, "model requests": 100, "commands": 1000, "reads and writes": 50_000}
_TIMEOUTS_OF_COMMANDS = 10
# The most that a stalled host adds to a command, on the clock that otherwise leaves out load.
_FREE_SECONDS = 0.5


class Allowance:
    """Bounds a grader that polls, which spends no time of its own. Load changes no count here.

    A call that has begun is never cut short, as a submission that hangs in it must be scored.
    """

    def __init__(self, grader: Grader, attempts: Sequence[Attempt]) -> None:
        extra = sum(map(grader.extra_calls, attempts))
        self._limits = {kind: calls * len(attempts) + extra for kind, calls in _CALLS.items()}
        self._used: Counter[str] = Counter()
        self._timeout = grader.timeout
        self._most_seconds = (_TIMEOUTS_OF_COMMANDS * len(attempts) + extra) * grader.timeout
        self._seconds = 0.0

    async def take(self, kind: str) -> None:
        self._used[kind] += 1
        if self._used[kind] > self._limits[kind]:
            await self._stop(f"{self._limits[kind]} {kind}", "extra_calls")
        if kind == "commands" and self._seconds > self._most_seconds:
            await self._stop(f"{self._most_seconds:g} s of commands", "timeout or extra_calls")

    def charge(self, seconds: float) -> None:
        self._seconds += min(max(seconds - _FREE_SECONDS, 0.0), self._timeout)

    async def _stop(self, limit: str, setting: str) -> None:
        await hangs.stop_grader(f"gave no score within {limit}; if it needs more, raise {setting}")


class _MeteredAttempt(Attempt):
    __slots__ = ("_allowance",)

    def __init__(self, attempt: Attempt, allowance: Allowance) -> None:
        # Shared, so that all graders use one cached diff.
        self.__dict__ = vars(attempt)
        self._allowance = allowance

    def model(self, name: str) -> ChatModel:
        return _MeteredModel(super().model(name), self._allowance)

    @asynccontextmanager
    async def vm(self, **options: Any) -> AsyncIterator[VM]:
        await self._allowance.take("VMs")
        async with super().vm(**options) as vm:
            yield _MeteredVM(vm, self._allowance)


def metered(attempt: Attempt, allowance: Allowance) -> Attempt:
    kind: type = type(attempt)
    return _metered_kind(kind)(attempt, allowance)


@cache
def _metered_kind(kind: type) -> type[_MeteredAttempt]:
    """A subclass and not a proxy, so that a grader's altered copy of an attempt acts as altered."""
    return type(kind.__name__, (_MeteredAttempt, kind), {})


class _MeteredModel:
    def __init__(self, model: ChatModel, allowance: Allowance) -> None:
        self._model, self._allowance = model, allowance

    async def complete(self, *arguments: Any, **options: Any) -> Completion:
        await self._allowance.take("model requests")
        return await self._model.complete(*arguments, **options)


class _MeteredVM(VM):
    def __init__(self, vm: VM, allowance: Allowance) -> None:
        vars(self).update(vars(vm))
        self._allowance = allowance
        self._commands = 0
        self._charged_until = 0.0

    async def exec(self, *arguments: Any, **options: Any) -> ExecResult:
        async with self._command():
            return await super().exec(*arguments, **options)

    async def resume(self, **options: Any) -> ExecResult:
        async with self._command():
            return await super().resume(**options)

    async def read(self, *arguments: Any, **options: Any) -> bytes:
        await self._allowance.take("reads and writes")
        return await super().read(*arguments, **options)

    async def write(self, path: str, data: bytes) -> None:
        await self._allowance.take("reads and writes")
        await super().write(path, data)

    async def snapshot(self) -> Snapshot:
        await self._allowance.take("VMs")
        return await super().snapshot()

    @asynccontextmanager
    async def _command(self) -> AsyncIterator[None]:
        await self._allowance.take("commands")
        # Commands that overlap add to one clock, and no second of it may be charged twice.
        if not self._commands:
            self._charged_until = self.link.busy_seconds
        self._commands += 1
        try:
            yield
        finally:
            self._commands -= 1
            self._allowance.charge(self.link.busy_seconds - self._charged_until)
            self._charged_until = self.link.busy_seconds
