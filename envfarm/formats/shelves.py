"""Numbered collections of tasks that are read on demand, so that their size costs no memory.

A shelf may not know its size at first. It finds its tasks in steps that are each quick, so that a
run can take those steps between its other work.
"""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence

from envfarm.errors import InputError
from envfarm.task import Task

MAX_TASKS = 1_000_000
_KEPT_IN_MEMORY = 1000

Placed = tuple[str, Task]
"""A task, after the place to name in messages about it."""


class Shelf:
    """As it stands, one whose size is known."""

    def __init__(self, count: int, read: Callable[[int], Placed]) -> None:
        self.count = count
        """How many tasks have been found so far."""
        self.is_whole = True
        self._read = read
        self._last: tuple[int, Placed] | None = None

    def advance(self) -> None:
        """Takes one step, which finds the next task, passes over one, or finds the end."""

    def get(self, index: int) -> Placed:
        # A filter reads a task, and then its reader asks for the same one.
        if self._last is None or self._last[0] != index:
            self._last = index, self._read(index)
        return self._last[1]

    def has(self, index: int) -> bool:
        while index >= self.count and not self.is_whole:
            self.advance()
        return index < self.count

    def size(self) -> int:
        while not self.is_whole:
            self.advance()
        return self.count

    def __iter__(self) -> Iterator[Placed]:
        index = 0
        while self.has(index):
            yield self.get(index)
            index += 1


class Spool(Shelf):
    """What an iterator gives. It cannot go back, so all but its first tasks wait in a file."""

    def __init__(self, name: str, tasks: Iterator[Placed]) -> None:
        super().__init__(0, self._recall)
        self.is_whole = False
        self._name = name
        self._tasks = tasks
        self._first: list[Placed] = []
        self._ends = array("Q", [0])
        self._failure: InputError | None = None

    def advance(self) -> None:
        # An iterator that has raised then looks finished.
        if self._failure:
            raise self._failure
        try:
            if placed := next(self._tasks, None):
                self._keep(placed)
            else:
                self.is_whole = True
        except InputError as error:
            self._failure = error
            raise

    def _keep(self, placed: Placed) -> None:
        refuse_too_many(self._name, self.count + 1)
        if self.count < _KEPT_IN_MEMORY:
            self._first.append(placed)
        else:
            self._spill(placed)
        self._last = self.count, placed
        self.count += 1

    def _spill(self, placed: Placed) -> None:
        try:
            if self.count == _KEPT_IN_MEMORY:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            pickle.dump(placed, self._file)
            self._file.flush()
        except (OSError, pickle.PicklingError, AttributeError, TypeError) as error:
            raise InputError(f"{placed[0]}: cannot be put in a temporary file: {error}") from None
        self._ends.append(self._file.tell())

    def _recall(self, index: int) -> Placed:
        if index < _KEPT_IN_MEMORY:
            return self._first[index]
        start, end = self._ends[index - _KEPT_IN_MEMORY : index - _KEPT_IN_MEMORY + 2]
        placed: Placed = pickle.loads(os.pread(self._file.fileno(), end - start, start))
        return placed


class Selection(Shelf):
    """Those of another shelf's tasks that pass a test, which each gets once, in order."""

    def __init__(self, source: Shelf, keep: Callable[[Task], bool]) -> None:
        super().__init__(0, lambda index: source.get(self._kept[index]))
        self.is_whole = False
        self._source = source
        self._keep = keep
        self._kept = array("L")
        self._tested = 0

    def advance(self) -> None:
        source = self._source
        if self._tested == source.count and not source.is_whole:
            source.advance()
        if self._tested < source.count:
            if self._keep(source.get(self._tested)[1]):
                self._kept.append(self._tested)
            self._tested += 1
        self.count = len(self._kept)
        self.is_whole = source.is_whole and self._tested == source.count


class Chain(Shelf):
    """Several shelves, one after another."""

    def __init__(self, parts: Sequence[Shelf]) -> None:
        super().__init__(0, self._locate)
        self._parts = parts
        self._recount()

    def advance(self) -> None:
        before = self.count
        self._recount()
        if self.count == before and not self.is_whole:
            next(part for part in self._parts if not part.is_whole).advance()
            self._recount()

    def _recount(self) -> None:
        self.count, self.is_whole = 0, True
        for part in self._parts:
            if self.is_whole:
                self.count, self.is_whole = self.count + part.count, part.is_whole

    def _locate(self, index: int) -> Placed:
        for part in self._parts:
            if index < part.count:
                return part.get(index)
            index -= part.count
        raise IndexError(index)


def refuse_too_many(name: object, count: int) -> None:
    if count > MAX_TASKS:
        raise InputError(f"{name}: more than the limit of {MAX_TASKS} tasks")
