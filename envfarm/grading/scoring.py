"""Calls one grader within its limits, and decides whose fault a failure is."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import cache
from typing import Any, TypeVar

from pydantic import ValidationError

from envfarm import plugins
from envfarm.episode import Score
from envfarm.errors import FarmError, GraderError, GuestError, ModelError
from envfarm.farm.snapshot import Snapshot
from envfarm.farm.vm import VM, ExecResult
from envfarm.grading import hangs
from envfarm.grading.attempt import Attempt
from envfarm.grading.grader import Grader
from envfarm.inputs import explain
from envfarm.policy.chat import ChatModel, Completion

# A short timeout is meant for the submitted code, and must not fail a grader on a busy host.
_LEAST_OWN_SECONDS = 5.0
_CALLS = {"VMs": 100, "model requests": 100, "commands": 1000, "reads and writes": 50_000}
_TIMEOUTS_OF_COMMANDS = 10
# The most that a stalled host adds to a command, on the clock that otherwise leaves out load.
_FREE_SECONDS = 0.5

T = TypeVar("T")


async def score_alone(name: str, grader: Grader, attempt: Attempt) -> Score:
    score = await _call(name, grader, [attempt], lambda metered: grader.grade(metered[0]))
    return _checked(name, score)


def score_of_wreck(error: GuestError) -> Score:
    return Score(value=0, reason=f"while it was graded, {error}")


async def score_together(name: str, grader: Grader, attempts: Sequence[Attempt]) -> list[Score]:
    try:
        scores = await _call(name, grader, attempts, lambda metered: grader.grade_group(metered))
    except GuestError as error:
        raise GraderError(f"grader {name} did not score a wrecked VM: {error}") from error
    if not isinstance(scores, Sequence) or len(scores) != len(attempts):
        raise GraderError(f"grader {name} did not return one Score for each attempt")
    return [_checked(name, score) for score in scores]


def _checked(name: str, score: object) -> Score:
    if not isinstance(score, Score):
        raise GraderError(f"grader {name} returned {type(score).__name__}, not a Score")
    try:
        # `model_copy` and `model_construct` make a Score without validating it.
        return Score.model_validate(score.model_dump(include={*Score.model_fields}, warnings=False))
    except ValidationError as error:
        raise GraderError(f"grader {name} returned a bad Score: {explain(Score, error)}") from None


async def _call(
    name: str,
    grader: Grader,
    attempts: Sequence[Attempt],
    grade: Callable[[Sequence[Attempt]], Awaitable[T]],
) -> T:
    async def blaming_the_grader() -> T:
        try:
            allowance = _Allowance(grader, attempts)
            return await grade([_metered(attempt, allowance) for attempt in attempts])
        except (GuestError, FarmError, asyncio.CancelledError, GeneratorExit, hangs.Hung):
            raise
        except ModelError as error:
            raise GraderError(f"grader {name}: {error}") from error
        except BaseException as error:
            raise GraderError(f"grader {name} raised {_describe(error)}") from error

    limit = max(grader.timeout, _LEAST_OWN_SECONDS)
    try:
        task = await hangs.within(limit, blaming_the_grader())
        if task.cancelled():
            raise GraderError(f"grader {name} raised CancelledError")
        return task.result()
    except hangs.Hung:
        raise GraderError(f"grader {name} gave no score within {limit:g} s") from None
    except hangs.Stopped as offence:
        raise GraderError(f"grader {name} {offence}") from None


def _describe(error: BaseException) -> str:
    if isinstance(error, ValidationError) and error.title == Score.__name__:
        return f"an error in making its Score: {explain(Score, error)}"
    return plugins.describe_crash(error)


class _Allowance:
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

    def __init__(self, attempt: Attempt, allowance: _Allowance) -> None:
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


def _metered(attempt: Attempt, allowance: _Allowance) -> Attempt:
    kind: type = type(attempt)
    return _metered_kind(kind)(attempt, allowance)


@cache
def _metered_kind(kind: type) -> type[_MeteredAttempt]:
    """A subclass and not a proxy, so that a grader's altered copy of an attempt acts as altered."""
    return type(kind.__name__, (_MeteredAttempt, kind), {})


class _MeteredModel:
    def __init__(self, model: ChatModel, allowance: _Allowance) -> None:
        self._model, self._allowance = model, allowance

    async def complete(self, *arguments: Any, **options: Any) -> Completion:
        await self._allowance.take("model requests")
        return await self._model.complete(*arguments, **options)


class _MeteredVM(VM):
    def __init__(self, vm: VM, allowance: _Allowance) -> None:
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
