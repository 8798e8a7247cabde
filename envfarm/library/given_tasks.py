"""Tasks that a config holds as objects. They are saved in the run, for what reads it later."""

import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

from envfarm.config import RunConfig
from envfarm.env.settings import as_table
from envfarm.errors import InputError
from envfarm.formats.task_set import TaskSet, on_shelf
from envfarm.formats.tasks import shelf_of
from envfarm.runs.writer import holds_a_run
from envfarm.task import Task


class GivenTasks:
    def __init__(self) -> None:
        self._sets: dict[str, TaskSet] = {}

    def take_from(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The config with a name for each set, so that it is checked before anything is saved."""
        table = as_table(config)
        for name, holder in _holders(table):
            tasks = holder.get("tasks")
            if isinstance(tasks, Iterable) and not isinstance(tasks, str | bytes | Mapping):
                shelf = shelf_of(f"config: {name}", [tasks] if isinstance(tasks, Task) else tasks)
                self._sets[name], holder["tasks"] = on_shelf(shelf), name
                if not self._sets[name]:
                    raise InputError(f"config: {name}: holds no tasks")
        return table

    @contextmanager
    def saved_in(self, run: Path, settings: RunConfig) -> Iterator[RunConfig]:
        """The config that names the files. If no run comes of it, they are removed again."""
        table = settings.model_dump(exclude_unset=True) | {"out": str(run)}
        with ExitStack() as stack:
            if self._sets and not run.exists():
                stack.callback(_remove_if_empty, run)
            for name, holder in _holders(table):
                if name in self._sets:
                    holder["tasks"] = str(file := run / f"{name}.jsonl")
                    if file.exists() or holds_a_run(run):
                        _compare(self._sets[name], file)
                    else:
                        self._sets[name].save(file)
                        stack.callback(_remove_if_unused, file)
            yield RunConfig.model_validate(table)


def _holders(table: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each table that may have `tasks`, after the name of their file."""
    yield "tasks", table
    if isinstance(heldout := table.get("heldout"), dict):
        yield "heldout", heldout
    if isinstance(mix := table.get("mix"), list):
        yield from ((f"mix-{n}", part) for n, part in enumerate(mix) if isinstance(part, dict))


def _compare(tasks: TaskSet, file: Path) -> None:
    if not file.exists():
        raise InputError(f"{file.parent}: this run's tasks were given as a path; give that again")
    # Beside it, since a row's paths are relative to its file.
    tasks.save(draft := file.with_name(f".given-{secrets.token_hex(8)}.jsonl"))
    try:
        # Not their bytes, which differ with a dict's order, and with each key that tasks gain.
        if any(a != b for a, b in zip_longest(TaskSet.load(draft), TaskSet.load(file))):
            raise InputError(f"{file}: holds other tasks than these; give another `out`")
    finally:
        draft.unlink()


def _remove_if_unused(file: Path) -> None:
    if not holds_a_run(file.parent):
        file.unlink(missing_ok=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
