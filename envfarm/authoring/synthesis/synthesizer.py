"""The loop: screens candidates in batches, validates those that are left, and writes each task."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing

from envfarm.authoring.synthesis.assembly import broken_task, intact_task
from envfarm.authoring.synthesis.baseline import Baseline, measure
from envfarm.authoring.synthesis.candidates import Rejection
from envfarm.authoring.synthesis.instructions import choose_examples, write_instruction
from envfarm.authoring.synthesis.journal import RECIPE, Header, Journal
from envfarm.authoring.synthesis.lab import Lab
from envfarm.authoring.synthesis.project import Project
from envfarm.authoring.synthesis.screening import Screen, Trial, line_up
from envfarm.authoring.synthesis.settings import WRITER, Settings
from envfarm.authoring.validation import Kind, Validator
from envfarm.config import RunConfig
from envfarm.controller.concurrency import concurrently, task_group
from envfarm.controller.progress import Progress, Stage
from envfarm.episode import Group
from envfarm.errors import EnvfarmError, FarmError
from envfarm.farm.farm import Farm
from envfarm.inputs import encodable
from envfarm.policy.models import Models
from envfarm.task import Task

_log = logging.getLogger(__name__)

_BATCH = 8
# Past this, the fault lies with the repository or the image, and every task would have it.
_MOST_INVALID_IN_A_ROW = 8
_SLOTS_PER_LAB_VM = 4


class Synthesizer:
    """`farm` and `models` are open. `image` comes from `image_of`."""

    def __init__(
        self,
        project: Project,
        image: list[str],
        settings: Settings,
        journal: Journal,
        config: RunConfig,
        farm: Farm,
        models: Models,
    ) -> None:
        self._project, self._image, self._settings = project, image, settings
        self._journal, self._config, self._farm = journal, config, farm
        self._writer = models.get(WRITER) if WRITER in config.models else None
        self._intact = intact_task(project, image, journal.folder / RECIPE)
        self._lab = Lab(farm, project, self._intact)
        self._validator = Validator(
            farm, config, repeats=settings.repeats, stop_early=True, record=self._note_failures
        )
        self._failed: dict[str, set[str]] = {}
        self._invalid = 0
        self._width = min(_cpu_slots(config), config.concurrency)

    async def run(self, progress: Progress) -> None:
        async with aclosing(self._lab):
            with progress.stage("running the repository's tests"):
                baseline = await self._baseline()
            with progress.stage("tasks", self._settings.count) as stage:
                stage.done = len(self._journal.tasks())
                await self._fill(baseline, stage)

    async def _baseline(self) -> Baseline:
        if self._journal.header:
            return self._journal.header.baseline
        project = self._project
        baseline = await measure(project, self._lab, self._farm, self._intact)
        _log.info("%d tests pass every time", len(baseline.tests))
        self._journal.start(
            Header(
                repository=project.name, digest=project.digest, image=self._image, baseline=baseline
            )
        )
        return baseline

    async def _fill(self, baseline: Baseline, stage: Stage) -> None:
        """No more are validated at once than are still wanted, so the count is never passed."""
        running: set[asyncio.Task[None]] = set()
        async with aclosing(self._screened(baseline, stage)) as trials, task_group() as group:
            while (wanted := self._settings.count - stage.done) > 0:
                running = {each for each in running if not each.done()}
                if len(running) >= min(wanted, self._width):
                    await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                elif trial := await anext(trials, None):
                    running.add(group.create_task(self._decide(trial, baseline, stage)))
                else:
                    return

    async def _screened(self, baseline: Baseline, stage: Stage) -> AsyncGenerator[Trial]:
        """In the order of the line-up, whatever the number of VMs."""
        project, settings, journal = self._project, self._settings, self._journal
        screen = await asyncio.to_thread(
            Screen, project, baseline, settings.max_tests, journal.outcomes
        )
        drafts = line_up(project, baseline, settings.methods, self._config.seed)
        size = _BATCH * max(1, self._width // _SLOTS_PER_LAB_VM)
        while trials := await asyncio.to_thread(screen.take, drafts, size):
            jobs = [trial.job for trial in trials if trial.job]
            batches = (jobs[start : start + _BATCH] for start in range(0, len(jobs), _BATCH))
            probes = (p for batch in await concurrently(map(self._lab.run, batches)) for p in batch)
            for trial in trials:
                if trial.job:
                    screen.after_running(trial, next(probes))
                if trial.outcome.rejection:
                    journal.add(trial.outcome)
            stage.detail = f"{len(journal.outcomes)} candidates tried"
            for trial in trials:
                if not trial.outcome.rejection:
                    failures = list((trial.failures or {}).values())
                    trial.examples = await choose_examples(
                        project, trial.candidate, failures, self._lab
                    )
                    yield trial

    async def _decide(self, trial: Trial, baseline: Baseline, stage: Stage) -> None:
        project, outcome, failures = self._project, trial.outcome, trial.failures or {}
        seconds = baseline.loading.seconds + sum(baseline.tests[t].seconds for t in trial.required)
        task = broken_task(
            self._intact, project, trial.candidate, list(failures), trial.required, seconds
        )
        outcome.rejection, outcome.detail = await self._validate(task, set(failures))
        if outcome.rejection:
            self._journal.add(outcome)
            self._invalid += outcome.rejection is Rejection.INVALID
            if self._invalid >= _MOST_INVALID_IN_A_ROW:
                raise EnvfarmError(f"{self._invalid} in a row did not validate: {outcome.detail}")
            return
        self._invalid = 0
        text, outcome.instruction = await write_instruction(
            project, trial.candidate, trial.examples, self._writer
        )
        outcome.task = task.name
        self._journal.add(outcome, task.model_copy(update={"instruction": text}))
        stage.done += 1
        _log.info("wrote %s", task.name)

    async def _validate(self, task: Task, failing: set[str]) -> tuple[Rejection | None, str | None]:
        verdict = await self._validator.check(task)
        failed = self._failed.pop(task.name, set())
        for fault in verdict.faults:
            detail = encodable(f"{fault.message}: {fault.output[:500]}")
            if fault.kind is Kind.ERROR:
                # The candidate is not to blame, so it is left for the next run.
                raise FarmError(f"{task.name}: {detail}")
            return Rejection.INVALID, detail
        # A score keeps only so many checks.
        if failed - failing or len(failed) < min(len(failing), 1000):
            return Rejection.UNSTEADY, min(failed ^ failing)
        return None, None

    def _note_failures(self, task: Task, group: Group) -> None:
        scores = (grade.score for episode in group.episodes for grade in episode.grades)
        checks = (check for score in scores if score for check in score.checks)
        self._failed.setdefault(task.name, set()).update(c.name for c in checks if not c.value)


def _cpu_slots(config: RunConfig) -> int:
    return config.farm.cpu_slots or len(os.sched_getaffinity(0))
