"""A whole run: start the farm and the models, then evaluate or train."""

from contextlib import AsyncExitStack

from envfarm import plugins
from envfarm.controller.concurrency import concurrently, task_group
from envfarm.controller.decisions import ErrorBudget
from envfarm.controller.dispatch import Dispatcher
from envfarm.controller.group import GroupRunner
from envfarm.controller.midtraining import MidtrainingJob
from envfarm.controller.plan import Plan
from envfarm.controller.progress import Progress
from envfarm.controller.training import Learner, train
from envfarm.farm.images import get_image
from envfarm.policy.learning import Trainer, TrainerSetup
from envfarm.policy.loading import load_policy
from envfarm.policy.protocol import Policy, TrainablePolicy
from envfarm.runs.rows import Phase
from envfarm.runs.writer import RunWriter, recording_the_outcome


async def execute(plan: Plan, writer: RunWriter, progress: Progress) -> None:
    """However this ends, no VM or process is left, and `run.json` says how it ended."""
    with recording_the_outcome(writer.finish):
        async with AsyncExitStack() as stack:
            await _Run(plan, writer, progress, stack).run()


class _Run:
    def __init__(
        self, plan: Plan, writer: RunWriter, progress: Progress, stack: AsyncExitStack
    ) -> None:
        self._plan = plan
        self._config = plan.config
        self._writer = writer
        self._progress = progress
        self._stack = stack

    async def run(self) -> None:
        plan, config = self._plan, self._config
        policy, learner = await self._start()
        runner = GroupRunner(plan.farm, policy, config, plan.models)
        budget = ErrorBudget(config.errors.budget, plan.episodes)
        dispatcher = Dispatcher(runner, self._writer, budget, self._progress, config.concurrency)
        if not (learner and config.train):
            await dispatcher.evaluate(plan.tasks, config.group_size, Phase.EVAL, None, "evaluation")
            return
        await self._measure_heldout(dispatcher, 0, "held-out, before")
        await train(config, plan.tasks, learner, dispatcher)
        await self._measure_heldout(dispatcher, config.train.steps, "held-out, after")

    async def _measure_heldout(self, dispatcher: Dispatcher, step: int, title: str) -> None:
        if heldout := self._config.heldout:
            tasks = self._plan.heldout
            await dispatcher.evaluate(tasks, heldout.group_size, Phase.HELDOUT, step, title)

    async def _start(self) -> tuple[Policy, Learner | None]:
        await self._open_judges()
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

    async def _open_judges(self) -> None:
        if self._config.models:
            models = self._plan.models
            with self._progress.stage("loading the graders' models"):
                await self._stack.enter_async_context(models)
            self._stack.callback(lambda: self._writer.note(model_usage=models.usage()))

    async def _open_farm(self) -> None:
        farm = self._plan.farm
        tasks = self._plan.tasks + self._plan.heldout
        with self._progress.stage("preparing the VM snapshot"):
            async with task_group() as beside:
                # On a first run, this builds while the farm fetches its kernel and probes KVM.
                beside.create_task(get_image(tasks[0].image))
                await self._stack.enter_async_context(farm)
            self._progress.census = farm.census
            self._writer.note(backend=farm.description)
            # A machine that cannot boot ends the run. A set-up that fails costs only its task.
            for task in {task.image: task for task in tasks}.values():
                await farm.snapshot(
                    task.model_copy(update={"workspace": {}, "setup": [], "services": []})
                )

    async def _open_models(self, policy: Policy) -> tuple[Policy, Learner | None]:
        learner = self._make_learner(policy)
        parts: list[Policy | Trainer] = [policy, learner.trainer] if learner else [policy]
        for part in parts:
            self._stack.push_async_callback(part.close)
        with self._progress.stage("loading the policy"):
            await concurrently(part.open() for part in parts)
        return policy, learner

    def _make_learner(self, policy: Policy) -> Learner | None:
        if (settings := self._config.train) is None:
            return None
        assert isinstance(policy, TrainablePolicy)
        setup = TrainerSetup(
            policy.model, settings, self._config.seed, self._writer.make_weight_store()
        )
        return Learner(
            plugins.load("trainers", "trainer", settings.trainer)(setup), policy, setup.store
        )
