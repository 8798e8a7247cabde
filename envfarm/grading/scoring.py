"""Calls graders, decides whose fault a failure is, and turns scores into a reward."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from envfarm import plugins
from envfarm.cache import key as cache_key
from envfarm.episode import Grade, Score
from envfarm.errors import FarmError, GraderError, GuestError
from envfarm.farm import stopwatch
from envfarm.files import digest
from envfarm.grading.grader import Attempt, Grader
from envfarm.grading.score_cache import ScoreCache

# A short timeout is meant for the submitted code, and must not fail a grader on a busy host.
_LEAST_OWN_SECONDS = 5.0

T = TypeVar("T")


def reward(grades: Sequence[Grade]) -> float:
    """The weighted mean of the scores, and 0 if a gate scored under 1."""
    if any(grade.gate and grade.score.value < 1 for grade in grades):
        return 0.0
    return sum(g.weight * g.score.value for g in grades) / sum(g.weight for g in grades)


async def grade_attempt(
    name: str, grader: Grader, attempt: Attempt, cache: ScoreCache, task_key: object
) -> Grade:
    async def score() -> Score:
        return _checked(name, await _call(name, grader, lambda: grader.grade(attempt)))

    try:
        if not grader.cache:
            return _grade(name, grader, await score())
        key = cache_key(task_key, name, grader.model_dump(), digest(attempt.episode.submission))
        return _grade(name, grader, *await cache.get(key, score))
    except GuestError as error:
        return _grade(name, grader, Score(value=0, reason=f"while it was graded, {error}"))


async def grade_together(name: str, grader: Grader, attempts: Sequence[Attempt]) -> list[Grade]:
    try:
        scores = await _call(name, grader, lambda: grader.grade_group(attempts))
    except GuestError as error:
        raise GraderError(f"grader {name} did not score a wrecked VM: {error}") from error
    if not isinstance(scores, Sequence) or len(scores) != len(attempts):
        raise GraderError(f"grader {name} did not return one Score for each attempt")
    return [_grade(name, grader, _checked(name, score)) for score in scores]


def _grade(name: str, grader: Grader, score: Score, cached: bool = False) -> Grade:
    return Grade(grader=name, weight=grader.weight, gate=grader.gate, score=score, cached=cached)


def _checked(name: str, score: object) -> Score:
    if not isinstance(score, Score):
        raise GraderError(f"grader {name} returned {type(score).__name__}, not a Score")
    return score


async def _call(name: str, grader: Grader, grade: Callable[[], Awaitable[T]]) -> T:
    """Gives the grader's own code its timeout. Calls to the farm have deadlines of their own."""
    watch, limit = stopwatch.Stopwatch(), max(grader.timeout, _LEAST_OWN_SECONDS)

    async def timed() -> T:
        stopwatch.current.set(watch)
        try:
            return await grade()
        except (GuestError, FarmError):
            raise
        except (Exception, SystemExit) as error:
            raise GraderError(f"grader {name} raised {plugins.describe_crash(error)}") from error

    task = asyncio.create_task(timed())
    try:
        while watch.seconds < limit:
            await asyncio.wait([task], timeout=max(limit - watch.seconds, 0.1))
            if task.cancelled():
                raise GraderError(f"grader {name} raised CancelledError")
            if task.done():
                return task.result()
        raise GraderError(f"grader {name} gave no score within {limit:g} s")
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
