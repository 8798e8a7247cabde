"""`run_group`, the unit of work: rollouts of one task, graded, with faults retried."""

import asyncio
from collections import Counter
from functools import partial
from typing import Protocol

from pydantic import BaseModel

from envfarm.config import RunConfig
from envfarm.controller.activity import Activity
from envfarm.controller.concurrency import concurrently
from envfarm.controller.decisions import episode_seed
from envfarm.controller.rollout import Rollout, roll_out
from envfarm.controller.turnstile import Turnstile
from envfarm.episode import Episode, Group, Status
from envfarm.errors import BudgetSpent
from envfarm.farm.farm import Farm
from envfarm.farm.snapshot import Snapshot
from envfarm.grading.attempt import Attempt
from envfarm.grading.panel import RETRY_PAUSE_SECONDS, Panel, Scorecard
from envfarm.grading.reward import length_penalty
from envfarm.grading.score_cache import ScoreCache
from envfarm.harness.setup import Harness
from envfarm.policy.models import Models
from envfarm.policy.protocol import Policy
from envfarm.policy.service import ServicePolicy
from envfarm.runs import ledger
from envfarm.runs.packing import AnyGroup
from envfarm.task import Task


class GroupRequest(BaseModel, frozen=True):
    id: str
    task: Task
    size: int
    recorded: frozenset[int] = frozenset()
    """The members that are not to be run."""
    due: int = 0
    """When episodes queue, those with the lowest go first."""
    version: int = 0
    """The oldest weights that may sample it."""

    @property
    def episode_ids(self) -> list[str]:
        return [ledger.episode_id(self.id, n) for n in range(self.size) if n not in self.recorded]


class GroupCut(BudgetSpent):
    """The budget ran out. `group` has the episodes that had ended, graded, and none of the rest."""

    def __init__(self, message: str, group: Group) -> None:
        super().__init__(message)
        self.group = group

    def __reduce__(self) -> tuple[object, ...]:
        return GroupCut, (str(self), self.group)


class Runner(Protocol):
    @property
    def capacity(self) -> int:
        """How many episodes it can have in flight at this moment."""

    async def run_group(self, request: GroupRequest) -> AnyGroup: ...


class GroupRunner:
    def __init__(
        self,
        farm: Farm,
        policy: Policy,
        config: RunConfig,
        models: Models | None = None,
        activity: Activity | None = None,
    ) -> None:
        self.capacity = config.concurrency
        self.ended: Counter[str] = Counter()
        """How many episodes of each running group have made room. A failure does not count."""
        self._farm = farm
        self._policy = policy
        self._config = config
        self._models = models
        self._harness = Harness(config.harness, models)
        self._in_flight = Turnstile(config.concurrency)
        self._activity = activity or Activity()
        self._scores = ScoreCache()
        self._spent: str | None = None

    async def run_group(self, request: GroupRequest, policy: Policy | None = None) -> Group:
        """`policy` takes the place of the runner's own."""
        task, policy = request.task, policy or self._policy
        panel = Panel(task, self._config.errors.retries, self._scores)
        ids = request.episode_ids
        try:
            # Each start is held against eviction, so graders see the set-up that the policy did.
            held = await concurrently(self._run_episode(request, policy, panel, id_) for id_ in ids)
            cards = [card for card, _ in filter(None, held)]
            with self._activity.busy("graders"):
                await panel.grade_together(cards)
        finally:
            del self.ended[request.id]
        episodes = [self._penalised(card.graded_episode()) for card in cards]
        group = Group(id=request.id, task=task.name, episodes=episodes)
        if len(episodes) < len(ids):
            raise GroupCut(str(self._spent), group)
        return group

    async def _run_episode(
        self, request: GroupRequest, policy: Policy, panel: Panel, episode_id: str
    ) -> tuple[Scorecard, Snapshot | None] | None:
        """None if the budget cut it short, or was spent before it began."""
        task = request.task
        async with self._in_flight.place(request.due):
            if self._spent is not None:
                return None
            try:
                episode, start, carried = await self._roll_out(task, policy, episode_id)
            except BudgetSpent as spent:
                self._spent = str(spent)
                return None
            # The rollout's VM is gone before a grader asks for one, so the two cannot deadlock.
            card = Scorecard(Attempt(task, episode, self._farm, self._models, carried))
            with self._activity.busy("graders"):
                await panel.grade_alone(card)
        self.ended[request.id] += not (card.error or episode.error)
        if not panel.compares_attempts:
            # A carried machine is large, and the rest of its group may take long.
            card.attempt = Attempt(task, episode, self._farm, self._models)
        return card, start

    async def _roll_out(self, task: Task, policy: Policy, episode_id: str) -> Rollout:
        config, seed = self._config, episode_seed(self._config.seed, episode_id)
        asking = partial(self._activity.busy, "sampler", instead_of="farm")
        for retry in range(config.errors.retries + 1):
            await asyncio.sleep(retry * RETRY_PAUSE_SECONDS)
            with self._activity.busy("farm"):
                rollout = await roll_out(
                    self._farm,
                    policy,
                    config.limits,
                    task,
                    episode_id,
                    seed,
                    self._harness,
                    asking,
                )
            if rollout.episode.status is not Status.ERROR:
                break
            if isinstance(policy, ServicePolicy):
                policy.check_access()
        return rollout._replace(episode=rollout.episode.model_copy(update={"retries": retry}))

    def _penalised(self, episode: Episode) -> Episode:
        if episode.reward is None or self._config.train is None:
            return episode
        penalty = length_penalty(episode.turns, self._config.train.length_penalty)
        return episode.model_copy(update={"training_reward": episode.reward - penalty})
