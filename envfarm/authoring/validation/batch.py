"""Validates a set of tasks, holding only those that are in progress."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from envfarm.authoring.session import session
from envfarm.authoring.validation.hidden import Visible
from envfarm.authoring.validation.validator import Validator
from envfarm.authoring.validation.verdict import Verdict
from envfarm.config import RunConfig
from envfarm.controller.concurrency import concurrently
from envfarm.controller.plan import Plan, begin_plan
from envfarm.controller.progress import Progress, Stage
from envfarm.episode import Group
from envfarm.runs.rows import Phase
from envfarm.runs.writer import RunWriter
from envfarm.task import WORKSPACE, Task

_log = logging.getLogger(__name__)

_MOST_ANNOUNCED = 20


class Options(NamedTuple):
    repeats: int
    limit: int | None = None
    visible: Sequence[str] = ()
    """Patterns for every task, since a task in another format has no key for them."""


def plan_for(config: RunConfig, options: Options) -> Plan:
    """Refuses bad input before any VM boots. A missing judge is left for the verdicts to name."""
    Visible(options.visible, WORKSPACE)
    plan, intake = begin_plan(config, needs_models=False)
    if options.limit:
        return replace(plan, tasks=plan.tasks[: options.limit])
    intake.check_the_rest()
    return plan


class Batch:
    """`verdicts` grows as tasks are done, so an interrupted batch still has those."""

    def __init__(self, plan: Plan, options: Options, writer: RunWriter | None = None) -> None:
        self.total = len(plan.tasks)
        self._plan = plan
        self._visible = options.visible
        self._writer = writer
        self._validator = Validator(
            plan.farm, plan.config, plan.models, repeats=options.repeats, record=self._record
        )
        self._waiting = enumerate(plan.tasks)
        self._done: dict[int, Verdict] = {}
        self._failed = 0

    @property
    def verdicts(self) -> list[Verdict]:
        return [verdict for _, verdict in sorted(self._done.items())]

    async def run(self, progress: Progress) -> None:
        plan, total = self._plan, self.total
        # Enough to fill the seats, and two more for tasks that are being set up or searched.
        workers = min(total, plan.config.concurrency // (2 * self._validator.repeats) + 2)
        async with session(plan, progress, self._writer, self._findings):
            with progress.stage("tasks", total) as stage:
                await concurrently(self._work(stage) for _ in range(workers))

    async def _work(self, stage: Stage) -> None:
        for number, task in self._waiting:
            task = task.model_copy(update={"visible": [*task.visible, *self._visible]})
            self._done[number] = verdict = await self._validator.check(task, f"{number:05}")
            stage.done += 1
            if not verdict.passed:
                self._failed += 1
                stage.detail = f"{self._failed} with faults"
                if self._failed <= _MOST_ANNOUNCED and stage.total != 1:
                    _log.warning("%s: %s", task.name, verdict.faults[0].kind)

    def _record(self, task: Task, group: Group) -> None:
        if self._writer:
            self._writer.add_group(task, group, Phase.EVAL, None)

    def _findings(self) -> dict[str, object]:
        return {"validation": [verdict.as_json() for verdict in self.verdicts]}
