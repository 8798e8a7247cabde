"""Writes a run directory as the run goes.

A group's files are written before its rows, and its rows in one write, so a reader can follow it.
"""

import asyncio
import os
import platform
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from envfarm.config import RunConfig
from envfarm.errors import InputError
from envfarm.inputs import unreadable
from envfarm.runs import rows
from envfarm.runs.checkpoints import Checkpoints, Save
from envfarm.runs.disk import append_rows, flush, write_json, writing
from envfarm.runs.episode_files import Encoded, remove_files, write_files
from envfarm.runs.ledger import Ledger, episode_id
from envfarm.runs.lock import RunLock
from envfarm.runs.packing import AnyGroup, encoded
from envfarm.runs.reader import Facts
from envfarm.runs.retention import Pruner
from envfarm.runs.rows import Phase
from envfarm.runs.timeline import Moment
from envfarm.runs.weight_store import is_url, remove_store, weight_store
from envfarm.task import Task

_FILES = (rows.EPISODES, rows.METRICS, rows.TIMELINE)
_FOLDERS = (
    *(rows.TRANSCRIPTS, rows.SUBMISSIONS, rows.PROMPTS),
    *(rows.CHECKPOINTS, rows.WEIGHTS, rows.SCRATCH),
)

Outcome = Literal["finished", "stopped", "interrupted", "failed"]
Gauge = Callable[[], Mapping[str, object]]


def default_path() -> Path:
    return Path.cwd() / "runs" / f"{datetime.now():%Y%m%d-%H%M%S}-{os.urandom(2).hex()}"


class RunWriter:
    """Of a new run. It has the folder to itself until `finish`."""

    def __init__(self, path: Path, config: RunConfig) -> None:
        self.path = path
        self.episodes = 0
        self.outcome: Outcome | None = None
        self.ledger = Ledger(path)
        self.earlier = Facts(config={})
        """What `run.json` said before this process took the run up."""
        self.checkpoints = Checkpoints(path, config.keep.checkpoints)
        self.on_episodes: list[Callable[[Sequence[rows.EpisodeRow]], None]] = []
        self.on_step: list[Callable[[Mapping[str, Any]], None]] = []
        self._config = config
        self._pruner = Pruner(path, config.keep)
        self._gauges: list[Gauge] = []
        self._store: str | None = None
        self._made_folder = not os.path.lexists(path)
        self._run: dict[str, Any] = {
            "format": rows.FORMAT,
            "id": secrets.token_hex(8),
            "status": "running",
            "started": now(),
            "versions": versions(),
            "config": config.model_dump(mode="json") | {"out": str(path)},
        }
        if config.keep.transcripts != "all":
            self._run["pruned"] = True
        try:
            self._claim()
        except BaseException as error:
            self.let_go()
            if isinstance(error, OSError):
                raise unreadable(path, error) from None
            raise

    def let_go(self) -> None:
        """For a run that never reaches `finish`. A notebook keeps the traceback, and so this."""
        if hasattr(self, "_lock"):
            self._lock.release()

    def _claim(self) -> None:
        self._refuse_if_taken()
        if not self._made_folder and not self.path.is_dir():
            raise InputError(f"{self.path}: is not a folder; choose another --out")
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock = RunLock(self.path)
        self._refuse_if_taken()
        # `run.json` comes first, so that a kill leaves either no run or one that can be resumed.
        self.note()
        self._lay_out()

    def _refuse_if_taken(self) -> None:
        if holds_a_run(self.path):
            raise InputError(f"{self.path}: already holds a run; choose another --out")
        if taken := [name for name in _FILES + _FOLDERS if os.path.lexists(self.path / name)]:
            raise InputError(f"{self.path}: already holds {taken[0]}; choose another --out")

    def _lay_out(self) -> None:
        for name in _FILES:
            (self.path / name).open("a").close()
        for name in (rows.TRANSCRIPTS, rows.SUBMISSIONS):
            (self.path / name).mkdir(exist_ok=True)

    def note(self, **facts: object) -> None:
        """Adds facts to `run.json`."""
        self._run |= facts
        for gauge in self._gauges:
            self._run |= gauge()
        write_json(self.path / rows.RUN, self._run)

    def watch(self, gauge: Gauge) -> None:
        """Its facts are read afresh for each note."""
        self._gauges.append(gauge)

    def begin_work(self) -> None:
        """Called before each new group is run. A resumed run changes little until then."""

    def add_group(
        self, task: Task, group: AnyGroup, phase: Phase, step: int | None, digest: str | None = None
    ) -> None:
        content = encoded(task, group)
        with writing(self.path):
            write_files(self.path, task, content)
        self._add_rows(content, group.id, phase, step, digest)

    async def add_training_group(
        self, task: Task, group: AnyGroup, step: int | None, digest: str | None
    ) -> None:
        """A resume needs its tokens, so they are on disk before a row says that they are."""
        content = encoded(task, group)
        with writing(self.path):
            files = write_files(self.path, task, content)
            try:
                await asyncio.to_thread(flush, files)
            finally:
                self._add_rows(content, group.id, Phase.TRAIN, step, digest)

    def _add_rows(
        self, content: Encoded, group: str, phase: Phase, step: int | None, digest: str | None
    ) -> None:
        new = [
            rows.EpisodeRow(**each.row, group=group, phase=phase, step=step, task_digest=digest)
            for each in content.episodes
        ]
        self._note_new_costs()
        append_rows(self.path / rows.EPISODES, (row.model_dump() for row in new))
        for listener in self.on_episodes:
            listener(new)
        self.episodes += len(new)
        earlier = self.ledger.groups.get(group)
        rewards = [*(earlier.rewards if earlier else ()), *(row.reward for row in new)]
        self._offer(group, phase, step, rewards)

    def _note_new_costs(self) -> None:
        """What episodes cost is on record before they are. Time is noted every few seconds."""
        facts = (fact for gauge in self._gauges for fact in gauge().items())
        if any(key != "seconds" and self._run.get(key) != value for key, value in facts):
            self.note()

    def _offer(
        self, group: str, phase: Phase, step: int | None, rewards: Sequence[float | None]
    ) -> None:
        if len(rewards) == self._size(phase):
            with writing(self.path):
                ids = (episode_id(group, member) for member in range(len(rewards)))
                self._pruner.offer(ids, step, rewards)

    def _size(self, phase: Phase) -> int:
        heldout = self._config.heldout
        return heldout.group_size if heldout and phase is Phase.HELDOUT else self._config.group_size

    def add_metrics(self, row: Mapping[str, object]) -> None:
        append_rows(self.path / rows.METRICS, [row])
        for listener in self.on_step:
            listener(row)

    def add_moment(self, moment: Moment) -> None:
        append_rows(self.path / rows.TIMELINE, [moment.model_dump()])

    async def add_checkpoint(self, step: int, save: Save) -> None:
        """After that step's row of metrics. All rows so far reach the disk before it appears."""
        self.begin_work()
        await self.checkpoints.add(step, save)
        with writing(self.path):
            # They may be the files of many steps.
            past = self._pruner.advance(self.checkpoints.newest())
            await asyncio.to_thread(remove_files, self.path, past)

    def make_weight_store(self) -> str:
        self._store = weight_store(self.path, self._run["id"], self._config)
        if not is_url(self._store):
            try:
                Path(self._store).mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise unreadable(f"train.weights.store: {self._store}", error) from None
        return self._store

    def stop_early(self, reason: str) -> None:
        """The run ends in good order, with work left undone."""
        self.note(stop_reason=reason)

    def finish(self, outcome: Outcome, error: str | None = None) -> None:
        if self._store:
            remove_store(self._store)
        shutil.rmtree(self.path / rows.SCRATCH, ignore_errors=True)
        is_cut_short = outcome == "finished" and "stop_reason" in self._run
        self.outcome = "stopped" if is_cut_short else outcome
        try:
            self._record_the_end(error)
        finally:
            self._lock.release()

    def _record_the_end(self, error: str | None) -> None:
        """A run that failed before its first episode is removed, so that `--out` is free again."""
        if self.episodes or self.outcome != "failed":
            self.note(status=self.outcome, ended=now(), error=error)
            return
        self.outcome = None
        for name in _FOLDERS:
            with suppress(OSError):
                (self.path / name).rmdir()
        for name in (*_FILES, rows.RUN):
            (self.path / name).unlink(missing_ok=True)
        self._lock.release()
        if self._made_folder:
            with suppress(OSError):
                self.path.rmdir()


def holds_a_run(path: Path) -> bool:
    return os.path.lexists(path / rows.RUN)


@contextmanager
def recording_the_outcome(finish: Callable[[Outcome, str | None], None]) -> Iterator[None]:
    try:
        yield
    except (asyncio.CancelledError, KeyboardInterrupt):
        finish("interrupted", None)
        raise
    except Exception as error:
        finish("failed", str(error))
        raise
    finish("finished", None)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("envfarm", "torch", "transformers"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
