"""`run_group`, the unit of work: rollouts of one task, graded, with faults retried."""

import asyncio
import time
from dataclasses import dataclass, field
from functools import cached_property

from pydantic import BaseModel

from envfarm.config import RunConfig
from envfarm.controller.concurrency import concurrently
from envfarm.controller.decisions import episode_seed
from envfarm.controller.rollout import roll_out
from envfarm.episode import Episode, Grade, Group, Status
from envfarm.errors import FarmError, GraderError
from envfarm.farm.farm import Farm
from envfarm.farm.snapshot import Snapshot
from envfarm.grading.grader import Attempt, Grader
from envfarm.grading.loading import graders_of, ranks_groups
from envfarm.grading.score_cache import ScoreCache
from envfarm.grading.scoring import grade_attempt, grade_together, reward
from envfarm.policy.protocol import Policy
from envfarm.task import Task

_RETRY_PAUSE_SECONDS = 0.25


class GroupRequest(BaseModel, frozen=True):
    id: str
    task: Task
    size: int

    @cached_property
    def task_key(self) -> tuple[str, str]:
        return self.task.name, self.task.digest


@dataclass
class _Entry:
    """An episode on its way to a reward."""

    episode: Episode
    retries: int
    snapshot: Snapshot | None
    """Held against eviction, so that graders see the same run of set-up as the policy did."""
    grades: dict[int, Grade] = field(default_factory=dict)
    grading_seconds: float = 0.0
    error: str | None = None

    @property
    def gradable(self) -> bool:
        return not (self.episode.status is Status.ERROR or self.episode.forfeit or self.error)

    def finished(self) -> Episode:
        grades = [grade for _, grade in sorted(self.grades.items())]
        error = self.error or self.episode.error
        value = None if error is not None else 0.0 if self.episode.forfeit else reward(grades)
        update = {
            "status": self.episode.status if error is None else Status.ERROR,
            "error": error,
            "reward": value,
            "training_reward": value,
            "grades": grades,
            "retries": self.retries,
            "seconds": self.episode.seconds | {"grading": round(self.grading_seconds, 3)},
        }
        return self.episode.model_copy(update=update)


class GroupRunner:
    def __init__(self, farm: Farm, policy: Policy, config: RunConfig) -> None:
        self._farm = farm
        self._policy = policy
        self._config = config
        self._in_flight = asyncio.Semaphore(config.concurrency)
        self._scores = ScoreCache()

    async def run_group(self, request: GroupRequest) -> Group:
        graders = graders_of(request.task)
        ids = (f"{request.id}-{number:03}" for number in range(request.size))
        entries = await concurrently(self._run_episode(request, graders, id_) for id_ in ids)
        for index, grader in enumerate(graders):
            if ranks_groups(grader) and (gradable := [e for e in entries if e.gradable]):
                await self._grade(request, index, grader, gradable)
        return Group(
            id=request.id, task=request.task.name, episodes=[e.finished() for e in entries]
        )

    async def _run_episode(
        self, request: GroupRequest, graders: list[Grader], episode_id: str
    ) -> _Entry:
        async with self._in_flight:
            # The rollout's VM is gone before a grader asks for one, so the two cannot deadlock.
            entry = await self._roll_out(request.task, episode_id)
            for index, grader in enumerate(graders):
                if entry.gradable and not ranks_groups(grader):
                    await self._grade(request, index, grader, [entry])
        return entry

    async def _roll_out(self, task: Task, episode_id: str) -> _Entry:
        config, seed = self._config, episode_seed(self._config.seed, episode_id)
        for retry in range(config.errors.retries + 1):
            await asyncio.sleep(retry * _RETRY_PAUSE_SECONDS)
            episode, snapshot = await roll_out(
                self._farm, self._policy, config.limits, task, episode_id, seed
            )
            if episode.status is not Status.ERROR:
                break
        return _Entry(episode, retry, snapshot)

    async def _grade(
        self, request: GroupRequest, index: int, grader: Grader, entries: list[_Entry]
    ) -> None:
        """A failure is retried on the same submission: a new rollout would bias the group."""
        started, error = time.monotonic(), None
        attempts = [Attempt(request.task, entry.episode, self._farm) for entry in entries]
        for retry in range(self._config.errors.retries + 1):
            await asyncio.sleep(retry * _RETRY_PAUSE_SECONDS)
            try:
                grades = await self._call(request, index, grader, attempts)
            except (FarmError, GraderError) as failure:
                error = str(failure)
            else:
                error = None
                for entry, grade in zip(entries, grades, strict=True):
                    entry.grades[index] = grade
                break
        for entry in entries:
            entry.error = error
            entry.retries += retry
            entry.grading_seconds += time.monotonic() - started

    async def _call(
        self, request: GroupRequest, index: int, grader: Grader, attempts: list[Attempt]
    ) -> list[Grade]:
        name = request.task.graders[index].type
        if ranks_groups(grader):
            return await grade_together(name, grader, attempts)
        [attempt] = attempts
        return [await grade_attempt(name, grader, attempt, self._scores, request.task_key)]
