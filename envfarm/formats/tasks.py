"""Finds the tasks that `--tasks` names."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from envfarm import image_names, plugins
from envfarm.errors import InputError
from envfarm.formats import foreign
from envfarm.formats.folder_shelf import FolderShelf
from envfarm.formats.rows import Rows
from envfarm.formats.shelves import Placed, Shelf, Spool
from envfarm.formats.task_folder import SETTINGS, is_task_folder, load_task_folder
from envfarm.inputs import explain, unreadable, validate
from envfarm.task import Task


def open_tasks(source: str) -> Shelf:
    """`source` is a task folder, a folder of them, a JSONL file or `file.py:function`."""
    with _reading(source):
        shelf = _shelf_at(source)
    if not shelf.has(0):
        raise InputError(f"{source}: holds no tasks; a task is a folder with a {SETTINGS}")
    return shelf


def load_tasks(source: str) -> list[Placed]:
    """All of them at once."""
    names: set[str] = set()
    return [claim_name(placed, names) for placed in open_tasks(source)]


def claim_name(placed: Placed, taken: set[str]) -> Placed:
    place, task = placed
    if task.name in taken:
        raise InputError(f"{place}: name: '{task.name}' is taken by an earlier task")
    taken.add(task.name)
    return placed


def shelf_of(name: str, tasks: object) -> Shelf:
    """Of what users' code gave: a `TaskSet`, or any other iterable."""
    if isinstance(shelf := getattr(tasks, "_shelf", None), Shelf):
        return shelf
    if isinstance(tasks, Task) or not isinstance(tasks, Iterable):
        got = "one Task" if isinstance(tasks, Task) else type(tasks).__name__
        raise InputError(f"{name}: should give tasks, as a list or a TaskSet (got {got})")

    def placed() -> Iterator[Placed]:
        with blaming(name):
            for task in tasks:
                yield place_generated(name, task)

    return Spool(name, placed())


def place_generated(name: str, task: object) -> Placed:
    if not isinstance(task, Task):
        raise InputError(f"{name}: gave a {type(task).__name__}, not an envfarm.Task")
    return f"{name}: task '{task.name}'", task


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """For users' code that makes tasks."""
    try:
        yield
    except InputError:
        raise
    except ValidationError as error:
        raise InputError(f"{name}: {explain(Task, error)}") from error
    except (Exception, SystemExit) as error:
        raise InputError(f"{name}: {plugins.describe_crash(error)}") from error


@contextmanager
def _reading(source: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(Path(error.filename or source), error) from None


def _shelf_at(source: str) -> Shelf:
    path = Path(source)
    if plugins.is_file_reference(source):
        make = plugins.load_reference(source)
        with blaming(source):
            return shelf_of(source, make() if callable(make) else make)
    if path.suffix.lower() == ".jsonl" and not path.is_dir():
        rows = Rows(path)
        return Shelf(len(rows), lambda index: _from_row(*rows.read(index), path.parent))
    if path.is_file():
        raise InputError(f"{source}: should be a task folder, a .jsonl file or file.py:function")
    if is_task_folder(path):
        return Shelf(1, lambda _: _from_folder(path))
    return FolderShelf(path, _from_folder)


def _from_row(place: str, row: object, base: Path) -> Placed:
    if foreign.is_foreign_row(row):
        place, task = foreign.load_foreign_row(row, place)
    else:
        task = validate(Task, row, place)
    return place, _anchored(task, base)


def _from_folder(folder: Path) -> Placed:
    with _reading(folder):
        if foreign.is_foreign_folder(folder):
            place, task = foreign.load_foreign_folder(folder)
        else:
            place, task = str(folder / SETTINGS), load_task_folder(folder)
        return place, _anchored(task, folder)


def _anchored(task: Task, base: Path) -> Task:
    graders = [g.model_copy(update={"type": plugins.anchored(g.type, base)}) for g in task.graders]
    task = task.with_images(lambda image: image_names.anchored(image, base))
    tools = task.tools and [plugins.anchored(tool, base) for tool in task.tools]
    return task.model_copy(update={"graders": graders, "tools": tools})
