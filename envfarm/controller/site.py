"""Where a run's work is done. `OneHost` is this machine, and `cluster/` has the other kind."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Protocol

from envfarm import plugins
from envfarm.controller.activity import Activity
from envfarm.controller.concurrency import task_group
from envfarm.controller.group import GroupRunner, Runner
from envfarm.controller.plan import Plan
from envfarm.controller.progress import Progress
from envfarm.farm.images import get_image
from envfarm.policy.learning import Trainer, TrainerSetup
from envfarm.policy.protocol import Policy
from envfarm.runs.writer import RunWriter
from envfarm.task import Task

Usage = dict[str, dict[str, int]]


def added_usage(now: Usage, earlier: Usage) -> Usage:
    return {
        name: {key: count + earlier.get(name, {}).get(key, 0) for key, count in usage.items()}
        for name, usage in now.items()
    }


@dataclass(frozen=True)
class Running:
    """The parts of a run that its site works with. What it opens, it leaves on `stack`."""

    plan: Plan
    writer: RunWriter
    progress: Progress
    activity: Activity
    stack: AsyncExitStack


class Site(Protocol):
    async def open(self) -> None:
        """Before all else. It loads the graders' models."""

    def model_usage(self) -> Usage: ...

    async def open_farm(self, common: Task | None) -> None:
        """Raises if `common`, the machine that the first tasks share, cannot boot."""

    def place_policy(self, policy: Policy) -> Policy:
        """What stands for it from now on, with the same protocols. Neither is open yet."""

    def make_weight_store(self) -> str: ...

    def place_trainer(self, setup: TrainerSetup) -> Trainer: ...

    def runner(self, policy: Policy) -> Runner:
        """Once the farm and that placed policy are open."""


SiteKind = Callable[[Running], Site]


class OneHost:
    def __init__(self, running: Running) -> None:
        self._running = running
        self._plan = running.plan

    async def open(self) -> None:
        if self._plan.config.models:
            with self._running.progress.stage("loading the graders' models"):
                await self._running.stack.enter_async_context(self._plan.models)

    def model_usage(self) -> Usage:
        return self._plan.models.usage()

    async def open_farm(self, common: Task | None) -> None:
        running, farm = self._running, self._plan.farm
        async with task_group() as beside:
            # On a first run, this builds while the farm fetches its kernel and probes KVM.
            if common:
                beside.create_task(get_image(common.image))
            await running.stack.enter_async_context(farm)
        running.progress.census = farm.census
        running.writer.note(backend=farm.description)
        # If no task can boot, the run ends. Any other image or set-up costs only its tasks.
        if common:
            await farm.snapshot(common)

    def place_policy(self, policy: Policy) -> Policy:
        return policy

    def make_weight_store(self) -> str:
        return self._running.writer.make_weight_store()

    def place_trainer(self, setup: TrainerSetup) -> Trainer:
        trainer: Trainer = plugins.load("trainers", "trainer", setup.config.trainer)(setup)
        return trainer

    def runner(self, policy: Policy) -> Runner:
        plan = self._plan
        return GroupRunner(plan.farm, policy, plan.config, plan.models, self._running.activity)
