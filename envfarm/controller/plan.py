"""Loads and checks a run's input, before anything starts."""

from collections.abc import Sequence
from dataclasses import dataclass

from envfarm import plugins
from envfarm.config import FarmConfig, RunConfig
from envfarm.config.harness import AgentProgram
from envfarm.controller.intake import Intake, together
from envfarm.controller.midtraining import MidtrainingJob
from envfarm.errors import InputError
from envfarm.farm.backends.choice import can_fork
from envfarm.farm.farm import Farm
from envfarm.farm.images import check_image
from envfarm.grading.loading import check_graders, graders_of
from envfarm.harness.setup import Harness
from envfarm.inputs import naming
from envfarm.policy.loading import load_policy, refuse_untrainable
from envfarm.policy.models import Models
from envfarm.policy.protocol import Policy, TrainablePolicy
from envfarm.policy.scripted import NoopPolicy
from envfarm.policy.threads import AgentPolicy
from envfarm.task import Task


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    farm: Farm
    models: Models
    tasks: Sequence[Task]
    heldout: Sequence[Task]
    start: Policy | MidtrainingJob
    """The policy, or the job that makes its model."""


def make_plan(config: RunConfig) -> Plan:
    """With every task checked."""
    plan, intake = begin_plan(config)
    intake.check_the_rest()
    return plan


def begin_plan(config: RunConfig, needs_models: bool = True) -> tuple[Plan, Intake]:
    """With the first tasks checked, so that a large set starts as soon as a small one."""
    farm = Farm(**dict(config.farm))
    if config.train and config.policy is not None:
        refuse_untrainable(config.policy)
    policy = load_policy(config.policy, config.sampling) if config.policy is not None else None
    if config.train:
        plugins.load("trainers", "trainer", config.train.trainer)
        if policy and not isinstance(policy, TrainablePolicy):
            raise InputError(
                f"policy {config.policy} has no weights to train; to evaluate it, pass --tasks"
                " and leave out --steps and [train]"
            )
    models = Models(config.models)
    harness = Harness(config.harness, models)
    _check_agent("harness.agent", config.harness.agent, policy)

    def check(task: Task) -> None:
        check_task(config.farm, models if needs_models else None, policy, task)
        harness.check(task)

    intake = Intake(config, check)
    tasks, heldout = together(intake.parts), together(intake.heldout)
    if policy:
        return Plan(config, farm, models, tasks, heldout, policy), intake
    assert config.midtrain
    return Plan(config, farm, models, tasks, heldout, MidtrainingJob(config.midtrain)), intake


def bare(task: Task) -> Task:
    """Its machine, before anything of the task's own is done to it."""
    return task.model_copy(
        update={"workspace": {}, "setup": [], "services": [], "user": "root", "workdir": None}
    )


def check_task(farm: FarmConfig, models: Models | None, policy: Policy | None, task: Task) -> None:
    """Its `InputError` names the key, for the caller to put the file's name before."""
    with naming("image"):
        check_image(task.image)
    _check_agent("agent", task.agent, policy)
    if models is None:
        graders_of(task)
    else:
        check_graders(task, models)
    if task.carry == "live" and not can_fork(farm.backend):
        raise InputError(f'carry: "live" needs a fork, and {farm.backend} cannot make one')
    if policy:
        policy.check(task)


def _check_agent(key: str, agent: AgentProgram | None, policy: Policy | None) -> None:
    if agent and agent.image:
        with naming(f"{key}.image"):
            check_image(agent.image)
    # A policy with fixed calls plays them on the built-in tools. Any other would do so unnoticed.
    if agent and policy and not isinstance(policy, AgentPolicy | NoopPolicy):
        raise InputError(f"{key}: this policy cannot answer an agent program's requests")
