"""Turns a task's `[[graders]]` tables into graders."""

from pydantic import ValidationError

from envfarm import plugins
from envfarm.errors import InputError
from envfarm.grading.grader import Grader
from envfarm.inputs import explain
from envfarm.policy.models import Models
from envfarm.task import GraderSpec, Task


def graders_of(task: Task) -> list[Grader]:
    """Raises an `InputError` that names the key, for the caller to put the file's name before."""
    graders = [_load(spec, task, f"graders[{index}]") for index, spec in enumerate(task.graders)]
    if not any(grader.weight for grader in graders):
        raise InputError("graders: at least one needs a weight above 0")
    return graders


def check_graders(task: Task, models: Models) -> None:
    """Like `graders_of`, and also refuses a grader that needs a model which the run lacks."""
    for index, grader in enumerate(graders_of(task)):
        for name in grader.required_models():
            try:
                models.get(name)
            except InputError as error:
                raise InputError(f"graders[{index}]: {error}") from None


def _load(spec: GraderSpec, task: Task, key: str) -> Grader:
    kind = _grader_class(spec.type, f"{key}.type")
    try:
        grader = kind.model_validate(spec.model_extra)
        grader.check(task)
    except ValidationError as error:
        raise InputError(explain(kind, error, within=key)) from None
    except ValueError as error:
        raise InputError(f"{key}: {error}") from None
    except Exception as error:
        raise InputError(f"{key}: {plugins.describe_crash(error)}") from None
    if grader.cache and grader.compares_attempts():
        raise InputError(f"{key}.cache: a score that depends on the group cannot be cached")
    if grader.cache and task.carry != "files":
        raise InputError(f'{key}.cache: needs carry = "files", as equal files make the key')
    return grader


def _grader_class(name: str, key: str) -> type[Grader]:
    try:
        kind = plugins.load("graders", "grader", name)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    if not (isinstance(kind, type) and issubclass(kind, Grader)):
        raise InputError(f"{key}: {name} is not a subclass of envfarm.Grader")
    return kind
