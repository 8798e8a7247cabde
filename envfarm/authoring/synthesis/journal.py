"""The output folder: its tasks, and a journal of every candidate that has been decided.

A task is written under a hidden name, entered in the journal, and then renamed. So a kill at any
moment leaves only whole tasks in sight, and the next run finishes or removes the rest.
"""

import codecs
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

from pydantic import BaseModel

from envfarm.authoring.synthesis.baseline import Baseline
from envfarm.authoring.synthesis.candidates import Method, Rejection
from envfarm.authoring.synthesis.instructions import Author
from envfarm.errors import FarmError, InputError
from envfarm.formats.task_folder import save_task
from envfarm.inputs import matching, read_jsonl, unreadable, validate
from envfarm.task import Task

JOURNAL = "synthesis.jsonl"
RECIPE = "image.toml"
_UNFINISHED = ".unfinished"
_OPENING = b'{"format":'


class Header(BaseModel):
    format: Literal[1] = 1
    repository: str
    digest: str
    image: list[str]
    """Its name, and then what pip adds."""
    baseline: Baseline


class Outcome(BaseModel):
    candidate: str
    method: Method
    code: str | None = None
    symptom: str | None = None
    """A hash of the changed functions and the failing tests."""
    rejection: Rejection | None = None
    detail: str | None = None
    task: Annotated[str, matching(r"\w[\w.-]*", "the name of a task")] | None = None
    instruction: Author | None = None


class Journal:
    def __init__(self, folder: Path, file: BinaryIO) -> None:
        self.folder, self._file = folder, file
        rows = list(read_jsonl(folder / JOURNAL))
        self.header = validate(Header, rows[0][1], rows[0][0]) if rows else None
        self.outcomes = [validate(Outcome, row, place) for place, row in rows[1:]]

    def tasks(self) -> list[str]:
        """Those that are still there. One that the user removed is not made again."""
        return [o.task for o in self.outcomes if o.task and (self.folder / o.task).is_dir()]

    def check(self, digest: str, image: list[str]) -> None:
        if self.header and self.header.digest != digest:
            raise InputError(
                f"{self.folder}: holds tasks from other files, those of {self.header.repository}"
                " as it was then; choose another --out"
            )
        if self.header and self.header.image != image:
            raise InputError(
                f"{self.folder}: holds tasks for another image ({' '.join(self.header.image)});"
                " give the same --image and --pip, or choose another --out"
            )

    def start(self, header: Header) -> None:
        self._append(header)
        self.header = header

    def add(self, outcome: Outcome, task: Task | None = None) -> None:
        if task:
            with self._writing():
                save_task(task, self.folder / _UNFINISHED / task.name)
        self._append(outcome)
        self.outcomes.append(outcome)
        if task:
            self.settle()

    def settle(self) -> None:
        """Brings the last task into sight, if the journal has it, and removes any other."""
        with self._writing():
            name = self.outcomes[-1].task if self.outcomes else None
            if name and (source := self.folder / _UNFINISHED / name).exists():
                source.rename(self.folder / name)
            shutil.rmtree(self.folder / _UNFINISHED, ignore_errors=True)

    def _append(self, row: BaseModel) -> None:
        with self._writing():
            self._file.write(row.model_dump_json(exclude_none=True).encode() + b"\n")
            self._file.flush()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FarmError(f"cannot write the tasks in {self.folder}: {error.strerror}") from None


@contextmanager
def open_journal(folder: Path) -> Iterator[Journal]:
    """If the work ends before the journal has a row, the folder is left as it was found."""
    is_new = not os.path.lexists(folder)
    with _claim(folder) as file:
        try:
            journal = Journal(folder, file)
            journal.settle()
            yield journal
        finally:
            if not os.fstat(file.fileno()).st_size:
                for name in (RECIPE, JOURNAL):
                    (folder / name).unlink(missing_ok=True)
                if is_new:
                    with suppress(OSError):
                        folder.rmdir()


def _claim(folder: Path) -> BinaryIO:
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"{folder}: is not a folder; choose another --out")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if JOURNAL not in (names := set(os.listdir(folder)) - {".DS_Store"}) and names:
            raise InputError(f"{folder}: already holds {min(names)}; choose another --out")
        file = (folder / JOURNAL).open("a+b")
    except OSError as error:
        raise unreadable(folder, error) from None
    try:
        _lock(file, folder)
        _mend(file, folder)
    except InputError:
        file.close()
        raise
    return file


def _lock(file: BinaryIO, folder: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"{folder}: another synthesis is writing to it") from None


def _mend(file: BinaryIO, folder: Path) -> None:
    """A kill may have cut the last row short. An editor may have taken only its line end."""
    file.seek(0)
    data = file.read()
    if not _OPENING.startswith(data.removeprefix(codecs.BOM_UTF8).lstrip()[: len(_OPENING)]):
        raise InputError(f"{folder / JOURNAL}: is not a journal of synthesis; choose another --out")
    last = data.rpartition(b"\n")[2]
    try:
        json.loads(last)
        file.write(b"\n")
        file.flush()
    except ValueError:
        file.truncate(len(data) - len(last))
