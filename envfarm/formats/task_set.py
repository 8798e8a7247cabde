"""`TaskSet`: many tasks, to make, choose from, split and save."""

import hashlib
import json
import operator
import os
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from random import Random
from typing import SupportsIndex, overload

from envfarm import image_names, plugins
from envfarm.errors import InputError
from envfarm.formats.shelves import Chain, Placed, Selection, Shelf, refuse_too_many
from envfarm.formats.task_folder import save_task
from envfarm.formats.tasks import blaming, claim_name, open_tasks, place_generated, shelf_of
from envfarm.formats.twins import problem_digest
from envfarm.inputs import unreadable
from envfarm.task import Task


class TaskSet(Sequence[Task]):
    """A sequence of tasks that reads or makes each one when it is asked for."""

    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        self._shelf = shelf_of("TaskSet", tasks)

    @staticmethod
    def load(source: str | os.PathLike[str]) -> "TaskSet":
        """Of anything that `--tasks` takes."""
        return on_shelf(open_tasks(os.fspath(source)))

    @staticmethod
    def generate(make: Callable[[int, Random], Task], count: int, *, seed: int = 0) -> "TaskSet":
        """Task n is `make(n, random)`, where `random` depends on nothing but n and the seed."""
        name = getattr(make, "__name__", "TaskSet.generate")
        if code := getattr(make, "__code__", None):
            name = f"{os.path.basename(code.co_filename)}:{name}"
        if not isinstance(count, int) or count < 0:
            raise InputError(f"{name}: count: should be a whole number from 0 up (got {count!r})")
        refuse_too_many(name, count)

        def read(index: int) -> Placed:
            with blaming(call := f"{name}({index})"):
                return place_generated(call, make(index, Random(f"{seed}:{index}")))

        return on_shelf(Shelf(count, read))

    def where(self, keep: Callable[[Task], bool]) -> "TaskSet":
        def blamed(task: Task) -> bool:
            with blaming(f"TaskSet.where: task '{task.name}'"):
                return keep(task)

        return on_shelf(Selection(self._shelf, blamed))

    def tagged(self, *tags: str) -> "TaskSet":
        """Those that have each of these tags, and none that is written with a leading `!`."""
        wanted = {tag for tag in tags if not tag.startswith("!")}
        unwanted = {tag[1:] for tag in tags if tag.startswith("!")}
        if not tags:
            return self
        return self.where(lambda task: wanted <= {*task.tags} and unwanted.isdisjoint(task.tags))

    def distinct(self) -> "TaskSet":
        """Leaves out each task that differs from an earlier one only in name, tags or solution."""
        firsts: dict[str, object] = {}
        return self.where(
            lambda task: firsts.setdefault(problem_digest(task), mark := object()) is mark
        )

    def split(self, heldout: float, *, by: str | None = None) -> tuple["TaskSet", "TaskSet"]:
        """The tasks to train on, and about this share of them held out.

        A hash of its name decides a task's side, so adding or reordering tasks moves none.
        With `by="repo"`, its tag `repo:VALUE` decides, so tasks that share one stay together.
        """
        if not 0 < heldout < 1:
            raise InputError(f"heldout: should be a share between 0 and 1 (got {heldout})")
        return (
            self.where(lambda task: _lot(task, by) >= heldout),
            self.where(lambda task: _lot(task, by) < heldout),
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """To a new `.jsonl` file, or else as new task folders in this folder."""
        target, names = Path(path), set[str]()
        tasks = (claim_name(placed, names)[1] for placed in self._shelf)
        if target.suffix.lower() == ".jsonl":
            return _save_rows(tasks, target)
        for task in tasks:
            if "/" in task.name or "\0" in task.name or task.name.startswith("."):
                raise InputError(f"{target}: {task.name!r} cannot be the name of a task's folder")
            save_task(task, target / task.name)
        return None

    def __add__(self, other: Iterable[Task]) -> "TaskSet":
        return on_shelf(Chain([self._shelf, shelf_of("TaskSet", other)]))

    def __len__(self) -> int:
        return self._shelf.size()

    def __bool__(self) -> bool:
        return self._shelf.has(0)

    def __iter__(self) -> Iterator[Task]:
        return (task for _, task in self._shelf)

    @overload
    def __getitem__(self, index: SupportsIndex) -> Task: ...

    @overload
    def __getitem__(self, index: slice) -> "TaskSet": ...

    def __getitem__(self, index: SupportsIndex | slice) -> "Task | TaskSet":
        shelf = self._shelf
        if not isinstance(index, slice):
            is_found = (number := operator.index(index)) >= 0 and shelf.has(number)
            return shelf.get(number if is_found else range(len(self))[number])[1]
        # The first few of a set must not cost finding its end.
        is_early = (index.start or 0) >= 0 and (index.step or 1) > 0 and (index.stop or -1) > 0
        chosen = range(index.stop if is_early and shelf.has(index.stop - 1) else len(self))[index]
        return on_shelf(Shelf(len(chosen), lambda at: shelf.get(chosen[at])))

    def __repr__(self) -> str:
        return f"<TaskSet of {self._shelf.count}{'' if self._shelf.is_whole else ' or more'}>"


def on_shelf(shelf: Shelf) -> TaskSet:
    tasks = TaskSet()
    tasks._shelf = shelf
    return tasks


def shelf_under(tasks: TaskSet) -> Shelf:
    return tasks._shelf


def _lot(task: Task, by: str | None) -> float:
    """From 0 to 1. Users' splits rest on this, so it never changes."""
    key = task.name if by is None else next((t for t in task.tags if t.startswith(f"{by}:")), None)
    if key is None:
        raise InputError(f"task '{task.name}': tags: has no '{by}:VALUE' to split by")
    # macOS may spell an accent in a folder's name as two characters.
    key = unicodedata.normalize("NFC", key)
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:6]) / 2**48


def _save_rows(tasks: Iterable[Task], path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path}: already exists")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as staging:
            with (draft := Path(staging, path.name)).open("w", encoding="utf-8") as file:
                file.writelines(f"{_row(task, path.parent)}\n" for task in tasks)
            draft.rename(path)
    except OSError as error:
        raise unreadable(path, error) from None


def _row(task: Task, base: Path) -> str:
    try:
        # pydantic would write null for an infinity, and so change the grader.
        json.dumps([spec.model_extra for spec in task.graders], allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"task '{task.name}': graders: {error}") from None
    task = task.with_images(lambda image: _relative_image(image, base))
    graders = [g.model_copy(update={"type": _relative(g.type, base)}) for g in task.graders]
    tools = task.tools and [_relative(tool, base) for tool in task.tools]
    moved = task.model_copy(update={"graders": graders, "tools": tools})
    return moved.model_dump_json()


def _relative_image(image: str, base: Path) -> str:
    local = image_names.local_path(image)
    return image_names.with_path(image, os.path.relpath(local, base)) if local else image


def _relative(plugin: str, base: Path) -> str:
    return os.path.relpath(plugin, base) if plugins.is_file_reference(plugin) else plugin
