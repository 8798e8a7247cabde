"""Finds out whether a solution failed for want of a network that its task does not allow."""

import re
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
from envfarm.harness.setup import Harness
from envfarm.policy.oracle import OraclePolicy
from envfarm.task import Task

# A VM with no rule has no interface, so nothing hears what it asks for. This rule opens nothing.
_NOWHERE = ["nowhere.invalid"]
_FETCHES = re.compile(
    r"[^#]*\b(apt(-get)? +(-\S+ +)*(install|update)|pip3? +install|npm +(install|ci)"
    r"|uvx|uv +(add|pip|sync)|(curl|wget) .*https?://)"
)
_LOCAL = re.compile(r"localhost|127\.0\.0\.1|--no-index|--offline")


async def network_faults(farm: Farm, config: RunConfig, task: Task) -> list[Fault]:
    """Plays the solution once more, and listens to what each stage is refused."""
    rules = {stage: getattr(task.network, stage) or _NOWHERE for stage in ("rollout", "grading")}
    suspects = [] if task.network.grading else fetching_lines(task)
    task = task.model_copy(update={"network": task.network.model_copy(update=rules)})
    oracle = OraclePolicy("", config.sampling)
    with _listening() as in_rollout:
        rollout = await roll_out(
            farm, oracle, config.limits, task, "network", config.seed, Harness(config.harness)
        )
    if rollout.start is None:
        return []
    with _listening() as in_grading:
        card = Scorecard(Attempt(task, rollout.episode, farm, None, rollout.carried))
        await Panel(task, 0, ScoreCache()).grade_alone(card)
    findings = (
        ("the solution needs", "rollout", in_rollout),
        ("a grader needs", "grading", in_grading),
        # A script may fail before it asks for a host, as when the image has no curl.
        ("a grader probably needs", "grading", [] if in_grading else suspects),
    )
    return [_fault(task, claim, stage, lines) for claim, stage, lines in findings if lines]


def fetching_lines(task: Task) -> list[str]:
    """The lines of the hidden shell scripts that install or download something."""
    return [
        f"tests/{path}: {line.strip()}"
        for path, file in task.tests.items()
        if path.endswith(".sh")
        for line in file.data.decode(errors="replace").splitlines()
        if _FETCHES.match(line[:500]) and not _LOCAL.search(line)
    ]


def _fault(task: Task, claim: str, stage: str, evidence: list[str]) -> Fault:
    is_foreign = any(tag.startswith("format:") for tag in task.tags)
    message = (
        f"{claim} a network that it does not get; put what it fetches in the image, or allow the"
        f" hosts under network.{stage} in {'envfarm-overrides.toml' if is_foreign else 'task.toml'}"
    )
    return Fault(Kind.NETWORK, message, "\n".join(dict.fromkeys(evidence)))


@contextmanager
def _listening() -> Iterator[list[str]]:
    refusals: list[str] = []
    token = refusal_log.set(refusals)
    try:
        yield refusals
    finally:
        refusal_log.reset(token)
