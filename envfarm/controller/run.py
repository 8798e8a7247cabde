"""A whole run: start the farm and the models, then evaluate or train."""

import asyncio
import math
import time
from contextlib import AsyncExitStack
from dataclasses import asdict
from functools import partial

from envfarm.controller.activity import Activity
from envfarm.controller.concurrency import concurrently, task_group
from envfarm.controller.decisions import ErrorBudget
from envfarm.controller.dispatch import Dispatcher
from envfarm.controller.intake import Intake, known_size
from envfarm.controller.learner import Learner
from envfarm.controller.midtraining import MidtrainingJob
from envfarm.controller.plan import Plan, bare
from envfarm.controller.progress import Progress
from envfarm.controller.resuming import OriginCheck, check_agent, check_evaluated, check_heldout
from envfarm.controller.site import OneHost, Running, Site, SiteKind, Usage, added_usage
from envfarm.controller.timeline import keep_timeline
from envfarm.controller.training import train
from envfarm.errors import BudgetSpent
from envfarm.formats.shelves import MAX_TASKS
from envfarm.inputs import naming
from envfarm.policy.learning import Trainer, TrainerSetup
from envfarm.policy.loading import load_policy
from envfarm.policy.protocol import Policy, TrainablePolicy
from envfarm.policy.servable import AnsweringPolicy
from envfarm.policy.service import ServicePolicy, Spending
from envfarm.runs.rows import Phase
from envfarm.runs.writer import RunWriter, recording_the_outcome
from envfarm.tracking.trackers import Trackers

_NOTE_SECONDS = 2


async def execute(
    plan: Plan, intake: Intake, writer: RunWriter, progress: Progress, site: SiteKind = OneHost
) -> None:
    """However this ends, no VM or process is left, and `run.json` says how it ended."""
    async with Trackers(plan.config.tracking, writer.path) as trackers:
        run = partial(_execute, plan, intake, writer, progress, trackers, site)
        with recording_the_outcome(writer.finish):
            if plan.config.sampling.yield_to:
                # It brings aiohttp, which would slow the start of every run.
                from envfarm.controller.scavenging import scavenge

                await scavenge(plan, progress, run)
            else:
                await run()


async def _execute(
    plan: Plan,
    intake: Intake,
    writer: RunWriter,
    progress: Progress,
    trackers: Trackers,
    site: SiteKind,
) -> None:
    async with AsyncExitStack() as stack, task_group() as beside:
        activity = Activity()
        noting = beside.create_task(_keep_notes(writer, progress, activity))
        if writer.ledger.groups:
            with progress.stage("comparing the tasks with the run's"):
                await check_evaluated(writer.ledger, intake.parts, Phase.EVAL)
                await check_heldout(writer, intake.heldout)
        await trackers.start()
        checking = beside.create_task(intake.check_in_the_background())
        running = Running(plan, writer, progress, activity, stack)
        if plan.config.tracking.prometheus_port is not None:
            from envfarm.controller.metrics import export

            await export(running)
        try:
            await _Run(running, intake, site(running)).run()
        except BudgetSpent as spent:
            writer.stop_early(str(spent))
        checking.cancel()
        noting.cancel()


async def _keep_notes(writer: RunWriter, progress: Progress, activity: Activity) -> None:
    began = time.monotonic() - writer.earlier.seconds
    writer.watch(lambda: {"seconds": round(time.monotonic() - began, 3)})
    async with task_group() as beside:
        beside.create_task(
            keep_timeline(writer, progress, activity, lambda: time.monotonic() - began)
        )
        while True:
            # So that a kill loses little of the time and the spending that no row accounts for.
            writer.note()
            await asyncio.sleep(_NOTE_SECONDS)


class _Run:
    def __init__(self, running: Running, intake: Intake, site: Site) -> None:
        self._plan = running.plan
        self._intake = intake
        self._config = running.plan.config
        self._writer = running.writer
        self._progress = running.progress
        self._activity = running.activity
        self._stack = running.stack
        self._site = site

    async def run(self) -> None:
        config, intake = self._config, self._intake
        ledger, activity = self._writer.ledger, self._activity
        policy, learner = await self._start()
        runner = self._site.runner(policy)
        budget = ErrorBudget(
            config.errors.budget, self._planned_episodes(), ledger.episodes, ledger.errors
        )
        bound = config.train.max_staleness if config.train else 0
        dispatcher = Dispatcher(runner, self._writer, budget, self._progress, bound)
        if not (learner and config.train):
            await dispatcher.evaluate(
                intake.parts, config.group_size, Phase.EVAL, None, "evaluation"
            )
            return
        with self._progress.stage("counting the tasks"):
            sizes = await intake.find_sizes()
        parts = list(zip(intake.parts, sizes, strict=True))
        await train(config, parts, intake.heldout, learner, dispatcher, activity)

    def _planned_episodes(self) -> int:
        config, intake = self._config, self._intake
        if not config.train:
            return (known_size(intake.parts) or MAX_TASKS) * config.group_size
        trained = config.train.steps * config.train.groups_per_step * config.group_size
        if not (heldout := config.heldout):
            return trained
        evaluations = 1 + math.ceil(config.train.steps / (heldout.every or config.train.steps))
        size = known_size(intake.heldout) or MAX_TASKS
        return trained + evaluations * size * heldout.group_size

    async def _start(self) -> tuple[Policy, Learner | None]:
        await self._site.open()
        if self._config.models:
            self._writer.watch(lambda: {"model_usage": self._model_usage()})
        start = self._plan.start
        if not isinstance(start, MidtrainingJob):
            # A model that does not load is bad input, so it is found before any VM boots.
            models = await self._open_models(start)
            await self._open_farm()
            return models
        async with task_group() as beside:
            beside.create_task(self._open_farm())
            model = await start.cached(self._progress)
            self._writer.note(midtrained_model=str(model))
            return await self._open_models(load_policy(f"hf:{model}", self._config.sampling))

    def _model_usage(self) -> Usage:
        return added_usage(self._site.model_usage(), self._writer.earlier.model_usage)

    async def _open_farm(self) -> None:
        shelves = self._intake.parts + self._intake.heldout
        first = [task for shelf in shelves for _, task in shelf.start]
        common = bare(first[0]) if len({task.image for task in first}) == 1 else None
        with self._progress.stage("preparing the VM snapshot"):
            await self._site.open_farm(common)

    async def _open_models(self, policy: Policy) -> tuple[Policy, Learner | None]:
        policy = self._site.place_policy(policy)
        learner = self._make_learner(policy)
        parts: list[Policy | Trainer] = [policy, learner.trainer] if learner else [policy]
        for part in parts:
            self._stack.push_async_callback(part.close)
        if isinstance(service := policy, ServicePolicy):
            service.carry_over(self._writer.earlier.policy_usage or Spending())
            self._writer.watch(lambda: {"policy_usage": asdict(service.spending())})
        check_agent(self._writer, self._config.harness.agent)
        origin = OriginCheck(self._writer, self._config.policy, policy)
        with self._progress.stage("loading the policy"):
            # Only a trainer's model is known yet, and one from the hub has still to be downloaded.
            early = [origin.run()] if learner else []
            await concurrently([*early, *(part.open() for part in parts)])
            await origin.run()
            await self._check_for_agents(policy)
            if learner:
                await learner.start()
        return policy, learner

    async def _check_for_agents(self, policy: Policy) -> None:
        """Their answers are read as `envfarm serve` reads its own, which some tokenizers bar."""
        shelves = self._intake.parts + self._intake.heldout
        own = (task.agent for shelf in shelves for _, task in shelf.start)
        if (self._config.harness.agent or any(own)) and isinstance(policy, AnsweringPolicy):
            with naming("the policy cannot answer an agent program"):
                await policy.responder()

    def _make_learner(self, policy: Policy) -> Learner | None:
        if (settings := self._config.train) is None:
            return None
        assert isinstance(policy, TrainablePolicy)
        config, writer = self._config, self._writer
        version = writer.checkpoints.newest()
        setup = TrainerSetup(
            model=policy.model,
            config=settings,
            seed=config.seed,
            store=self._site.make_weight_store(),
            sampling=config.sampling,
            checkpoint=writer.checkpoints.path(version).absolute() if version else None,
            version=version,
        )
        return Learner(self._site.place_trainer(setup), policy, setup)
