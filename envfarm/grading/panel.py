"""Runs a task's graders on its attempts: gates first, with faults retried."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from envfarm.cache import key as cache_key
from envfarm.episode import Episode, Grade, Score, Status
from envfarm.errors import FarmError, GraderError, GuestError
from envfarm.files import digest
from envfarm.grading.attempt import Attempt
from envfarm.grading.loading import graders_of
from envfarm.grading.reward import closes_gate, reward
from envfarm.grading.score_cache import ScoreCache
from envfarm.grading.scoring import score_alone, score_of_wreck, score_together
from envfarm.task import Task

RETRY_PAUSE_SECONDS = 0.25


@dataclass
class Scorecard:
    """An attempt on its way to a reward."""

    attempt: Attempt
    grades: dict[int, Grade] = field(default_factory=dict)
    error: str | None = None
    retries: int = 0
    seconds: float = 0.0

    @property
    def is_gradable(self) -> bool:
        episode = self.attempt.episode
        return not (episode.status is Status.ERROR or episode.forfeit or self.error)

    def graded_episode(self) -> Episode:
        episode = self.attempt.episode
        grades = [grade for _, grade in sorted(self.grades.items())]
        error = self.error or episode.error
        value = None if error is not None else 0.0 if episode.forfeit else reward(grades)
        update = {
            "status": episode.status if error is None else Status.ERROR,
            "error": error,
            "reward": value,
            "training_reward": value,
            "grades": grades,
            "retries": episode.retries + self.retries,
            "seconds": episode.seconds | {"grading": round(self.seconds, 3)},
        }
        return episode.model_copy(update=update)


class Panel:
    """Call `grade_alone` on each card of a group, and then `grade_together` on all of them."""

    def __init__(self, task: Task, retries: int, cache: ScoreCache) -> None:
        self._task = task
        self._retries = retries
        self._cache = cache
        self._graders = graders = graders_of(task)
        order = sorted(range(len(graders)), key=lambda index: not graders[index].gate)
        self._comparing = [index for index in order if graders[index].compares_attempts()]
        self._alone = [index for index in order if index not in self._comparing]

    @property
    def compares_attempts(self) -> bool:
        return bool(self._comparing)

    async def grade_alone(self, card: Scorecard) -> None:
        for index in self._alone:
            await self._grade(index, [card])

    async def grade_together(self, cards: Sequence[Scorecard]) -> None:
        for index in self._comparing:
            await self._grade(index, cards)

    async def _grade(self, index: int, cards: Sequence[Scorecard]) -> None:
        wanted = []
        for card in filter(lambda card: card.is_gradable, cards):
            if gate := next(filter(closes_gate, card.grades.values()), None):
                skipped = f"the gate {gate.grader} failed"
                card.grades[index] = self._as_grade(index, None, skipped=skipped)
            else:
                wanted.append(card)
        if wanted:
            await self._with_retries(index, wanted)

    async def _with_retries(self, index: int, cards: list[Scorecard]) -> None:
        """A failure is retried on the same submission: a new rollout would bias the group."""
        started, error = time.monotonic(), None
        for retry in range(self._retries + 1):
            await asyncio.sleep(retry * RETRY_PAUSE_SECONDS)
            try:
                grades = await self._call(index, [card.attempt for card in cards])
            except (FarmError, GraderError) as failure:
                error = str(failure)
            else:
                error = None
                for card, grade in zip(cards, grades, strict=True):
                    card.grades[index] = grade
                break
        for card in cards:
            card.error = error
            card.retries += retry
            card.seconds += time.monotonic() - started

    async def _call(self, index: int, attempts: list[Attempt]) -> list[Grade]:
        name, grader = self._task.graders[index].type, self._graders[index]
        if index in self._comparing:
            return [self._as_grade(index, s) for s in await score_together(name, grader, attempts)]
        [attempt] = attempts
        score = partial(score_alone, name, grader, attempt)
        try:
            if not grader.cache:
                return [self._as_grade(index, await score())]
            key = cache_key(self._task_key, index, digest(attempt.episode.submission))
            return [self._as_grade(index, *await self._cache.get(key, score))]
        except GuestError as error:
            return [self._as_grade(index, score_of_wreck(error))]

    @cached_property
    def _task_key(self) -> tuple[str, str]:
        """The digest covers each grader's keys."""
        return self._task.name, self._task.digest

    def _as_grade(
        self, index: int, score: Score | None, cached: bool = False, skipped: str | None = None
    ) -> Grade:
        grader = self._graders[index]
        return Grade(
            grader=self._task.graders[index].type,
            weight=grader.weight,
            gate=grader.gate,
            score=score,
            cached=cached,
            skipped=skipped,
            is_judge=bool(grader.required_models()),
        )
