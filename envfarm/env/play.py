"""One episode behind `Env`: a rollout that waits for its calls, and then its grading."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from envfarm.controller.concurrency import concurrently
from envfarm.controller.plan import check_task
from envfarm.controller.rollout import Rollout, roll_out
from envfarm.env.remote import RemotePolicy
from envfarm.env.settings import EnvConfig
from envfarm.episode import Episode, Score, Status
from envfarm.errors import InputError
from envfarm.farm.farm import Farm
from envfarm.grading.attempt import Attempt
from envfarm.grading.panel import RETRY_PAUSE_SECONDS, Panel, Scorecard
from envfarm.harness.setup import Harness
from envfarm.harness.toolbox import refused
from envfarm.inputs import naming
from envfarm.policy.models import Models
from envfarm.policy.protocol import Call
from envfarm.runs.attention import scores_of
from envfarm.task import Task

_NO_AGENT = "an agent program makes its own calls, so it cannot be stepped; use `envfarm run`"


class Step(NamedTuple):
    output: str
    """What to show the model."""
    done: bool


@dataclass(frozen=True)
class Result:
    reward: float | None
    """From 0 to 1, or None if the status is `error`."""
    scores: dict[str, Score | None]
    """By grader, with None for one that a failed gate skipped."""
    status: str
    stop: str | None
    error: str | None

    @classmethod
    def of(cls, episode: Episode) -> Self:
        names = scores_of(episode.grades)
        scores = {name: grade.score for name, grade in zip(names, episode.grades, strict=True)}
        stop = episode.stop.value if episode.stop else None
        return cls(episode.reward, scores, episode.status.value, stop, episode.error)


class Stage:
    """What all of an `Env`'s episodes share."""

    def __init__(self, config: EnvConfig) -> None:
        if config.harness.agent:
            raise InputError(f"harness.agent: {_NO_AGENT}")
        self.config = config
        self.farm = Farm(**dict(config.farm))
        self.models = Models(config.models)
        self.harness = Harness(config.harness, self.models)

    def check(self, task: Task) -> None:
        if not isinstance(task, Task):
            raise InputError(f"task: should be an envfarm.Task (got {type(task).__name__})")
        with naming(f"task '{task.name}'"):
            if task.agent:
                raise InputError(f"agent: {_NO_AGENT}")
            check_task(self.config.farm, self.models, None, task)
            self.harness.check(task)


class Play:
    def __init__(self, stage: Stage, task: Task, panel: Panel, episode_id: str) -> None:
        self.stage, self.task, self.panel, self._id = stage, task, panel, episode_id
        self.policy = RemotePolicy()
        self.rolling = asyncio.create_task(self._roll_out())
        self.grading: asyncio.Task[None] | None = None
        self.result: Result | None = None
        closed = Episode(id=episode_id, task=task.name, status=Status.ERROR, error="it was closed")
        self._rollout = Rollout(closed, None, None)

    @property
    def error(self) -> str | None:
        """Once the rollout has ended."""
        if not self.rolling.cancelled():
            self.rolling.result()
        return self._rollout.episode.error

    async def step(self, call: Call) -> Step:
        """If this is cancelled the call goes on, so the episode is never left between states."""
        output = self.policy.play(call)
        ends: list[asyncio.Future[str] | asyncio.Task[None]] = [output, self.rolling]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if output.done():
            return Step(output.result(), done=False)
        if self.error is None and output is self.policy.unanswered:
            return Step(self._rollout.episode.turns[-1].tool_calls[-1].output, done=True)
        return Step(refused(call, "not run, because the episode has ended.").output, done=True)

    async def close(self) -> None:
        if not self.rolling.cancelling():
            self.rolling.cancel()
        await asyncio.wait([self.rolling])

    async def _roll_out(self) -> None:
        stage, policy = self.stage, self.policy
        for retry in range(stage.config.errors.retries + 1):
            await asyncio.sleep(retry * RETRY_PAUSE_SECONDS)
            rollout = await roll_out(
                stage.farm, policy, stage.config.limits, self.task, self._id, 0, stage.harness
            )
            # The history is the caller's, so an episode that has begun cannot begin again.
            if policy.prompt.done():
                break
        self._rollout = rollout

    async def _grade_alone(self) -> Scorecard:
        await asyncio.wait([self.rolling])
        episode, _, carried = self._rollout
        stage = self.stage
        card = Scorecard(Attempt(self.task, episode, stage.farm, stage.models, carried))
        if self.error is None:
            await self.panel.grade_alone(card)
        return card

    @staticmethod
    async def grade(plays: Sequence["Play"]) -> None:
        cards = await concurrently(play._grade_alone() for play in plays)
        await plays[0].panel.grade_together(cards)
        for play, card in zip(plays, cards, strict=True):
            play.result = Result.of(card.graded_episode())
            # A carried machine is large, and the caller may keep the episode.
            play._rollout = Rollout(play._rollout.episode, None, None)
