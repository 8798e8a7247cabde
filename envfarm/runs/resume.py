"""Takes up a run that was killed, stopped or failed.

Until new work begins, nothing that the run recorded is removed, and a failure puts `run.json` back.
"""

import logging
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress

from envfarm.config import RunConfig
from envfarm.errors import InputError
from envfarm.inputs import validate
from envfarm.runs import rows
from envfarm.runs.changes import Change, config_changes
from envfarm.runs.disk import append_rows, draft_of, flush, to_json, write_json, writing
from envfarm.runs.episode_files import files_of, own_row, remove_files
from envfarm.runs.ledger import episode_id, split_id
from envfarm.runs.lock import RunLock
from envfarm.runs.reader import Facts, read_episode, read_json
from envfarm.runs.rows import EpisodeRow, Phase
from envfarm.runs.timeline import Moment
from envfarm.runs.weight_store import remove_store, weight_store
from envfarm.runs.writer import Outcome, RunWriter, now, versions

_log = logging.getLogger(__name__)

_OF_ONE_ENDING = ("ended", "error", "stop_reason")


class ResumedWriter(RunWriter):
    """Making one reads the run, and raises `InputError` if it cannot go on under this config.

    That of a finished run has its `outcome` at once.
    """

    def _claim(self) -> None:
        self._lock = RunLock(self.path)
        self._as_found = read_json(self.path / rows.RUN)
        self.earlier = validate(Facts, self._as_found, self.path / rows.RUN)
        self._has_begun = False
        self._old_config = validate(RunConfig, self.earlier.config, self.path / rows.RUN)
        changes = config_changes(self._old_config, self._config)
        if refused := [str(change) for change in changes if not change.is_allowed]:
            self.ledger.refuse(f"its config has changed: {'; '.join(refused)}")
        has_more_steps = any(change.key == "train.steps" for change in changes)
        if self.earlier.status == "finished" and not has_more_steps:
            _log.info("this run has finished, so there is nothing to resume")
            self.outcome = "finished"
            self._lock.release()
            return
        self._lay_out()
        self._read_the_rows()
        self._check_the_tokens()
        self._announce(changes)

    def _read_the_rows(self) -> None:
        for name in (rows.EPISODES, rows.METRICS, rows.TIMELINE):
            rows.mend(self.path / name)
        self._version = self.checkpoints.newest()
        self._last_step = max((row["step"] for row in rows.read_metrics(self.path)), default=0)
        if self._version > self._last_step:
            self.ledger.refuse(f"{rows.METRICS} ends before the checkpoint of step {self._version}")
        self._retries_errors = self.earlier.status == "failed" or self.earlier.retry_errors
        self._withdrawn: set[str] = set()
        row = None
        for row in rows.read_episodes(self.path):
            self._take_in(row)
        if row:
            self._complete_the_group_of(row)

    def _take_in(self, row: EpisodeRow) -> None:
        self.episodes += 1
        if self._is_run_again(row):
            self._withdrawn.add(row.id)
        else:
            self.ledger.add(row)

    def _is_run_again(self, row: EpisodeRow) -> bool:
        """Errors are why a run fails. They get another try, unless the run has built on them."""
        if row.reward is not None or not self._retries_errors:
            return False
        if row.step is None:
            return True
        return row.step > self._last_step if row.phase is Phase.TRAIN else row.step >= self._version

    def _complete_the_group_of(self, last: EpisodeRow) -> None:
        """A kill can fall between the rows of a group, whose transcripts are whole by then."""
        group, member = split_id(last.id) or (last.group, 0)
        for later in range(member + 1, self._size(last.phase)):
            if (id_ := episode_id(group, later)) in self.ledger or id_ in self._withdrawn:
                continue
            with suppress(InputError):
                episode = read_episode(self.path, id_).episode
                place = last.model_dump(include={"phase", "step", "task_digest"})
                row = EpisodeRow(**own_row(episode), group=group, **place)
                append_rows(self.path / rows.EPISODES, [row.model_dump()])
                self._take_in(row)

    def _check_the_tokens(self) -> None:
        for group, record in self.ledger.groups.items():
            if record.phase is Phase.TRAIN and (record.step or 0) > self._version:
                for member in record.members:
                    transcript, *_ = files_of(self.path, episode_id(group, member))
                    if not transcript.exists():
                        self.ledger.refuse(
                            f"step {record.step} has no checkpoint and must be taken again,"
                            f" but {transcript} was not kept"
                        )

    def _announce(self, changes: list[Change]) -> None:
        start = f"the checkpoint of step {self._version}" if self._version else "the first step"
        where = f", from {start}" if self._config.train else ""
        _log.info("resuming with %d episodes recorded%s", self.ledger.episodes, where)
        for change in changes:
            _log.info("%s", change)
        if retried := len(self._withdrawn):
            _log.info("episodes that ended in error and get another try: %d", retried)
        resume = {
            "started": now(),
            "versions": versions(),
            "episodes": self.ledger.episodes,
            "checkpoint": self._version or None,
            "retried_errors": retried,
            "changes": {change.key: {"old": change.old, "new": change.new} for change in changes},
        }
        lasting = {k: v for k, v in self._as_found.items() if k not in _OF_ONE_ENDING}
        self._run |= lasting | {
            "status": "running",
            "config": self._run["config"],
            "resumes": [*self.earlier.resumes, resume],
            "retry_errors": self._retries_errors,
        }

    def make_weight_store(self) -> str:
        for config in (self._old_config, self._config):
            remove_store(weight_store(self.path, self._run["id"], config))
        shutil.rmtree(self.path / rows.SCRATCH, ignore_errors=True)
        return super().make_weight_store()

    def begin_work(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        with writing(self.path):
            if self._withdrawn:
                self._withdraw_the_errors()
            self._remove_files_with_no_row()
            self.note(retry_errors=False)
            # The killed run may have been pruning, and `[keep]` may have changed.
            self.checkpoints.prune()
            remove_files(self.path, self._pruner.advance(self._version))
        if self._config.keep.transcripts != "all":
            for group, record in self.ledger.groups.items():
                self._offer(group, record.phase, record.step, record.rewards)

    def _withdraw_the_errors(self) -> None:
        path = self.path / rows.EPISODES
        with draft_of(path).open("w") as file:
            for row in rows.read_episodes(self.path):
                if not self._is_run_again(row):
                    file.write(to_json(row.model_dump()))
        flush([draft_of(path)])
        draft_of(path).replace(path)
        self.episodes -= len(self._withdrawn)

    def _remove_files_with_no_row(self) -> None:
        for folder in (rows.TRANSCRIPTS, rows.SUBMISSIONS):
            with os.scandir(self.path / folder) as entries:
                for entry in entries:
                    stem = entry.name.rpartition(".")[0]
                    if stem not in self.ledger and split_id(stem):
                        os.unlink(entry)

    def add_metrics(self, row: Mapping[str, object]) -> None:
        """A step that is taken again keeps its first row, which has its real timings."""
        if isinstance(step := row["step"], int) and step > self._last_step:
            self.begin_work()
            super().add_metrics(row)

    def add_moment(self, moment: Moment) -> None:
        if self._has_begun:
            super().add_moment(moment)

    def finish(self, outcome: Outcome, error: str | None = None) -> None:
        if outcome == "finished":
            # With no work left, the killed run's leftovers must still go.
            self.begin_work()
        super().finish(outcome, error)

    def _record_the_end(self, error: str | None) -> None:
        if self.outcome == "failed" and not self._has_begun:
            write_json(self.path / rows.RUN, self._as_found)
            self.outcome = None
        else:
            self.note(status=self.outcome, ended=now(), error=error)
