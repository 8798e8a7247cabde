"""A run's site, when that is a Ray cluster."""

import asyncio

from envfarm.cluster.depot import Depot
from envfarm.cluster.judges import Judges
from envfarm.cluster.membership import Membership
from envfarm.cluster.plugin_code import pack, references_of_run
from envfarm.cluster.pools import Pools
from envfarm.cluster.readings import Readings
from envfarm.cluster.remote_host import Outfit
from envfarm.cluster.runner import ClusterRunner
from envfarm.cluster.session import connect
from envfarm.cluster.trainers import place_trainer
from envfarm.controller.concurrency import task_group
from envfarm.controller.group import Runner
from envfarm.controller.site import Running, Usage
from envfarm.policy.learning import Trainer, TrainerSetup
from envfarm.policy.protocol import Policy
from envfarm.task import Task


class ClusterSite:
    def __init__(self, running: Running) -> None:
        self._running, self._config = running, running.plan.config
        self._runner = ClusterRunner(self._config)
        self._readings = Readings(running.activity)
        self._backends: set[str] = set()

    async def open(self) -> None:
        config, progress, stack = self._config, self._running.progress, self._running.stack
        assert config.cluster
        code = [each for each in map(pack, references_of_run(config)) if each]
        with progress.stage("connecting to Ray"):
            self._session = session = await stack.enter_async_context(connect(config.cluster))
            session.give_every_actor(code)
            self._outfit = Outfit(config, session)
            self._members = Membership(self._outfit, self._runner, self._readings, self._note)
            await self._members.check_nodes()
            self._outfit.depot = await stack.enter_async_context(Depot.open(session, config))
        with progress.stage("loading the graders' models"):
            self._judges = await stack.enter_async_context(Judges(config.models, session))
        self._outfit.models = self._judges.for_hosts
        progress.census, progress.cluster = lambda: self._readings.census, self._runner.status
        # A fault in what runs beside the run ends it.
        self._beside = await stack.enter_async_context(task_group())
        self._tasks: list[asyncio.Task[None]] = []
        stack.callback(lambda: [task.cancel() for task in self._tasks])

    def model_usage(self) -> Usage:
        return self._judges.usage()

    async def open_farm(self, common: Task | None) -> None:
        depot = self._outfit.depot
        async with task_group() as beside:
            beside.create_task(depot.send_runtime())
            if common:
                await depot.send_task(common)
        self._outfit.common = common
        self._tasks.append(self._beside.create_task(self._members.keep()))
        await self._members.first_host()

    def place_policy(self, policy: Policy) -> Policy:
        self._pools = Pools(policy, self._config, self._session, self._outfit.depot, self._runner)
        return self._pools.stand_in

    def make_weight_store(self) -> str:
        return self._outfit.depot.share_store(self._running.writer.make_weight_store())

    def place_trainer(self, setup: TrainerSetup) -> Trainer:
        return place_trainer(setup, self._config, self._session, self._outfit.depot)

    def runner(self, policy: Policy) -> Runner:
        self._outfit.policy = self._pools.for_hosts
        return self._runner

    def _note(self, backend: str) -> None:
        if backend not in self._backends:
            self._backends.add(backend)
            self._running.writer.note(backend="; ".join(sorted(self._backends)))
