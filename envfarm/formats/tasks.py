"""Finds the tasks that `--tasks` names."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from envfarm import plugins
from envfarm.errors import InputError
from envfarm.formats.task_folder import SETTINGS, is_task_folder, load_task_folder
from envfarm.inputs import explain, read_jsonl, unreadable, validate
from envfarm.task import Task, is_recipe_path

MAX_TASKS = 1_000_000

Placed = tuple[str, Task]
"""A task, after the place to name in messages about it."""


def load_tasks(source: str) -> list[Placed]:
    """`source` is a task folder, a folder of them, a JSONL file or `file.py:function`."""
    found: dict[str, Placed] = {}
    try:
        for place, task in _tasks_at(source):
            if task.name in found:
                raise InputError(f"{place}: name: '{task.name}' is taken by an earlier task")
            if len(found) == MAX_TASKS:
                raise InputError(f"{source}: more than the limit of {MAX_TASKS} tasks")
            found[task.name] = place, task
    except OSError as error:
        raise unreadable(Path(error.filename or source), error) from None
    if not found:
        raise InputError(f"{source}: holds no tasks; a task is a folder with a {SETTINGS}")
    return list(found.values())


def _tasks_at(source: str) -> Iterator[Placed]:
    path = Path(source)
    if plugins.is_file_reference(source):
        yield from _generated(source)
    elif path.suffix.lower() == ".jsonl" and not path.is_dir():
        for place, row in read_jsonl(path):
            yield place, _anchored(validate(Task, row, place), path.parent)
    elif path.is_file():
        raise InputError(f"{source}: should be a task folder, a .jsonl file or file.py:function")
    else:
        for folder in _task_folders(path):
            yield str(folder / SETTINGS), _anchored(load_task_folder(folder), folder)


def _anchored(task: Task, base: Path) -> Task:
    graders = [g.model_copy(update={"type": plugins.anchored(g.type, base)}) for g in task.graders]
    image = str(base.absolute() / task.image) if is_recipe_path(task.image) else task.image
    return task.model_copy(update={"graders": graders, "image": image})


def _task_folders(path: Path) -> list[Path]:
    if is_task_folder(path):
        return [path]
    folders = (child for child in path.iterdir() if child.is_dir() and child.name[0] != ".")
    return sorted(filter(is_task_folder, folders))


def _generated(source: str) -> Iterator[Placed]:
    generate = plugins.load_reference(source)
    try:
        for task in generate():
            if not isinstance(task, Task):
                raise InputError(f"{source}: gave a {type(task).__name__}, not an envfarm.Task")
            yield f"{source}: task '{task.name}'", task
    except InputError:
        raise
    except ValidationError as error:
        raise InputError(f"{source}: {explain(Task, error)}") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"{source}: {plugins.describe_crash(error)}") from None
