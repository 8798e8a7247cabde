"""Finds out whether a solution failed for want of a network that its task does not allow."""

from collections.abc import Iterator
from contextlib import contextmanager

from envfarm.authoring.validation.verdict import Fault, Kind
from envfarm.config import RunConfig
from envfarm.controller.rollout import roll_out
from envfarm.farm.egress import refusal_log
from envfarm.farm.farm import Farm
from envfarm.grading.attempt import Attempt
from envfarm.grading.panel import Panel, Scorecard
from envfarm.grading.score_cache import ScoreCache
from envfarm.policy.oracle import OraclePolicy
from envfarm.task import Task

# A VM with no rule has no interface, so nothing hears what it asks for. This rule opens nothing.
_NOWHERE = ["nowhere.invalid"]


async def network_faults(farm: Farm, config: RunConfig, task: Task) -> list[Fault]:
    """Plays the solution once more, and listens to what each stage is refused."""
    rules = {stage: getattr(task.network, stage) or _NOWHERE for stage in ("rollout", "grading")}
    task = task.model_copy(update={"network": task.network.model_copy(update=rules)})
    oracle = OraclePolicy("", config.sampling)
    with _listening() as in_rollout:
        rollout = await roll_out(farm, oracle, config.limits, task, "network", config.seed)
    if rollout.start is None:
        return []
    with _listening() as in_grading:
        card = Scorecard(Attempt(task, rollout.episode, farm, None, rollout.carried))
        await Panel(task, 0, ScoreCache()).grade_alone(card)
    stages = (("the solution", "rollout", in_rollout), ("a grader", "grading", in_grading))
    is_foreign = any(tag.startswith("format:") for tag in task.tags)
    file = "envfarm-overrides.toml" if is_foreign else "task.toml"
    return [
        Fault(
            Kind.NETWORK,
            f"{who} needs a network that it does not get; put what it fetches in the image, or"
            f" allow the hosts under network.{stage} in {file}",
            "\n".join(dict.fromkeys(refusals)),
        )
        for who, stage, refusals in stages
        if refusals
    ]


@contextmanager
def _listening() -> Iterator[list[str]]:
    refusals: list[str] = []
    token = refusal_log.set(refusals)
    try:
        yield refusals
    finally:
        refusal_log.reset(token)
