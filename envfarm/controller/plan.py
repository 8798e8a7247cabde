"""Loads and checks all of a run's input, before anything starts."""

from dataclasses import dataclass

from envfarm import plugins
from envfarm.config import RunConfig
from envfarm.controller.midtraining import MidtrainingJob
from envfarm.errors import InputError
from envfarm.farm.farm import Farm
from envfarm.farm.images import recipe_for
from envfarm.formats.tasks import load_tasks
from envfarm.grading.loading import graders_of
from envfarm.policy.loading import load_policy
from envfarm.policy.protocol import Policy, TrainablePolicy
from envfarm.task import Task


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    farm: Farm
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
    tasks = _checked_tasks(config.tasks, policy)
    heldout = _checked_tasks(config.heldout.tasks, policy) if config.heldout else []
    _refuse_overlap(tasks, heldout)
    if policy:
        return Plan(config, farm, tasks, heldout, policy)
    assert config.midtrain
    return Plan(config, farm, tasks, heldout, MidtrainingJob(config.midtrain))


def _checked_tasks(source: str, policy: Policy | None) -> list[Task]:
    placed = load_tasks(source)
    for place, task in placed:
        try:
            recipe_for(task.image)
            graders_of(task)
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
