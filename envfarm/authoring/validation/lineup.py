"""Sorts a task's graders by what can be asked of them. Only an exact one must give 1 and 0."""

from dataclasses import dataclass

from envfarm.errors import InputError
from envfarm.grading.grader import Grader
from envfarm.grading.loading import graders_of
from envfarm.policy.models import Models
from envfarm.task import GraderSpec, Task


@dataclass(frozen=True)
class Lineup:
    exact: Task | None
    """The task with only the graders that need no model and no group."""
    exact_pays: bool
    """False if those are all gates that earn nothing, which doing nothing may pass."""
    judged: Task | None
    """The task with its judges too, if it has any that can run."""
    unchecked: list[str]


def line_up(task: Task, models: Models) -> Lineup:
    exact: list[tuple[GraderSpec, Grader]] = []
    runnable: list[tuple[GraderSpec, Grader]] = []
    unchecked = []
    for spec, grader in zip(task.graders, graders_of(task), strict=True):
        if obstacle := _obstacle(grader, models):
            unchecked.append(f"the {spec.type} grader was left out, as it {obstacle}")
            continue
        runnable.append((spec, grader))
        if not grader.required_models():
            exact.append((spec, grader))
    exact_pays = any(grader.weight for _, grader in exact)
    judged = _graded_by(task, runnable) if len(runnable) > len(exact) else None
    if not (exact_pays or judged):
        claim = "doing nothing scores 0" if exact else "the solution scores 1 and doing nothing 0"
        unchecked.append(f"whether {claim}: no grader that earns reward could run")
    return Lineup(_graded_by(task, exact), exact_pays, judged, unchecked)


def _obstacle(grader: Grader, models: Models) -> str | None:
    try:
        for name in grader.required_models():
            models.get(name)
    except InputError as error:
        return str(error)
    if grader.compares_attempts() and not grader.required_models():
        return "scores an attempt only against the rest of a group"
    return None


def _graded_by(task: Task, graders: list[tuple[GraderSpec, Grader]]) -> Task | None:
    specs = [spec for spec, _ in graders]
    if not any(grader.weight for _, grader in graders):
        specs = [spec.model_copy(update={"weight": 1.0}) for spec in specs]
    return task.model_copy(update={"graders": specs}) if specs else None
