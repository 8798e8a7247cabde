"""Turns a task's `[[graders]]` tables into graders."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from inspect import iscoroutinefunction, unwrap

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


def vet(grader: Grader, task: Task, key: str) -> None:
    """Refuses a grader that would fail only once the rollouts were paid for."""
    with _blaming(key, Grader):
        # A subclass that gives one of these keys a new default drops its bounds.
        Grader.model_validate({name: getattr(grader, name) for name in Grader.model_fields})
        _check_methods(grader)
    with _blaming(key, type(grader)):
        grader.check(task)
    names = _answer(grader, "required_models", key)
    if not _are_names(names):
        raise InputError(f"{key}: required_models should return a list of names {_got(names)}")
    compares = _answer(grader, "compares_attempts", key)
    if not isinstance(compares, bool):
        raise InputError(f"{key}: compares_attempts should return True or False {_got(compares)}")
    if grader.cache and compares:
        raise InputError(f"{key}.cache: a score that depends on the group cannot be cached")
    if grader.cache and task.carry != "files":
        raise InputError(f'{key}.cache: needs carry = "files", as equal files make the key')


def _load(spec: GraderSpec, task: Task, key: str) -> Grader:
    kind = _grader_class(spec.type, f"{key}.type")
    with _blaming(key, kind):
        grader = kind.model_validate(spec.model_extra)
    vet(grader, task, key)
    return grader


@contextmanager
def _blaming(key: str, kind: type[Grader]) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise InputError(explain(kind, error, within=key)) from None
    except ValueError as error:
        raise InputError(f"{key}: {' '.join(str(error).splitlines())}") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: {plugins.describe_crash(error)}") from None


def _check_methods(grader: Grader) -> None:
    kind = type(grader)
    if kind.grade is Grader.grade and kind.grade_group is Grader.grade_group:
        raise ValueError(f"{kind.__name__} should define `async def grade`, or grade_group")
    for name in ("grade", "grade_group"):
        method = getattr(grader, name)
        # A decorator's plain wrapper may hand on the coroutine.
        if not (iscoroutinefunction(method) or iscoroutinefunction(unwrap(method))):
            raise ValueError(f"{kind.__name__}.{name} should be an `async def`")
    for name in ("check", "required_models", "compares_attempts", "extra_calls"):
        if not callable(method := getattr(grader, name)) or iscoroutinefunction(method):
            raise ValueError(f"{kind.__name__}.{name} should be a plain `def`")


def _answer(grader: Grader, method: str, key: str) -> object:
    try:
        return getattr(grader, method)()
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: {method} raised {plugins.describe_crash(error)}") from None


def _are_names(value: object) -> bool:
    if isinstance(value, str) or not isinstance(value, Collection):
        return False
    return all(isinstance(name, str) for name in value)


def _got(value: object) -> str:
    return f"(got {' '.join(repr(value)[:80].split())})"


def _grader_class(name: str, key: str) -> type[Grader]:
    try:
        kind = plugins.load("graders", "grader", name)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    if not (isinstance(kind, type) and issubclass(kind, Grader)):
        raise InputError(f"{key}: {name} is not a subclass of envfarm.Grader")
    return kind
