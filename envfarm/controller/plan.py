"""Loads and checks all of a run's input, before anything starts."""

from dataclasses import dataclass
from functools import partial

from envfarm import plugins
from envfarm.config import FarmConfig, RunConfig
from envfarm.controller.midtraining import MidtrainingJob
from envfarm.errors import InputError
from envfarm.farm.backends.choice import can_fork
from envfarm.farm.farm import Farm
from envfarm.farm.images import recipe_for
from envfarm.formats.tasks import load_tasks
from envfarm.grading.loading import check_graders
from envfarm.policy.loading import load_policy
from envfarm.policy.models import Models
from envfarm.policy.protocol import Policy, TrainablePolicy
from envfarm.task import Task


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    farm: Farm
    models: Models
    tasks: list[Task]
    heldout: list[Task]
    start: Policy | MidtrainingJob
    """The policy, or the job that makes its model."""

    @property
    def episodes(self) -> int:
        config = self.config
        groups = (
            config.train.steps * config.train.groups_per_step if config.train else len(self.tasks)
        )
        heldout = 2 * len(self.heldout) * config.heldout.group_size if config.heldout else 0
        return groups * config.group_size + heldout


def make_plan(config: RunConfig) -> Plan:
    farm = Farm(**dict(config.farm))
    policy = load_policy(config.policy, config.sampling) if config.policy is not None else None
    if config.train:
        plugins.load("trainers", "trainer", config.train.trainer)
        if policy and not isinstance(policy, TrainablePolicy):
            raise InputError(
                f"policy {config.policy} has no weights to train; to evaluate it, pass --tasks"
                " and leave out --steps and [train]"
            )
    models = Models(config.models)
    load = partial(checked_tasks, policy=policy, models=models, farm=config.farm)
    tasks, heldout = load(config.tasks), load(config.heldout.tasks) if config.heldout else []
    _refuse_overlap(tasks, heldout)
    if policy:
        return Plan(config, farm, models, tasks, heldout, policy)
    assert config.midtrain
    return Plan(config, farm, models, tasks, heldout, MidtrainingJob(config.midtrain))


def checked_tasks(
    source: str, policy: Policy | None, models: Models, farm: FarmConfig
) -> list[Task]:
    placed = load_tasks(source)
    for place, task in placed:
        try:
            recipe_for(task.image)
            check_graders(task, models)
            if task.carry == "live" and not can_fork(farm.backend):
                raise InputError(f'carry: "live" needs a fork, and {farm.backend} cannot make one')
            if policy:
                policy.check(task)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
    return [task for _, task in placed]


def _refuse_overlap(tasks: list[Task], heldout: list[Task]) -> None:
    trained_on = {task.digest for task in tasks} if heldout else set()
    for task in heldout:
        if task.digest in trained_on:
            raise InputError(f"heldout.tasks: '{task.name}' is also a training task")
