"""A run as an export reads it: an episode at a time, up to where it was when the export began."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from envfarm.config import RunConfig
from envfarm.controller.progress import Stage
from envfarm.episode import Episode
from envfarm.errors import InputError
from envfarm.exports.contexts import rebuilt
from envfarm.exports.report import Report
from envfarm.inputs import unreadable, validate
from envfarm.runs import rows
from envfarm.runs.episode_files import files_of
from envfarm.runs.reader import StoredEpisode, read_facts, read_transcript
from envfarm.runs.rows import EpisodeRow, Phase, read_episodes
from envfarm.runs.selection import Selection

_LABELS = {"id", "task", "group", "phase", "step", "status", "reward", "training_reward"}


class Source:
    def __init__(self, run: Path, selection: Selection, stage: Stage) -> None:
        self.run = run
        self.selection = selection
        self.facts = read_facts(run)
        self.config = validate(RunConfig, self.facts.config, run / rows.RUN)
        self.report = Report()
        self._stage = stage
        self._lines = stage.total = _count_lines(run / rows.EPISODES)

    def every_row(self) -> Iterator[EpisodeRow]:
        return islice(read_episodes(self.run), self._lines)

    def selected(self) -> Iterator[EpisodeRow]:
        return filter(self.takes, self.every_row())

    def takes(self, row: EpisodeRow) -> bool:
        """It keeps the count, so it is asked once of each row."""
        is_taken = self.selection.admits(row) and self.selection.finds_text(self.run, row)
        self._stage.done += 1
        self.report.filtered_out += not is_taken
        return is_taken

    def transcript(self, row: EpisodeRow, with_tokens: bool = False) -> StoredEpisode | None:
        """None if it is gone. In a live run, that can happen at any moment."""
        try:
            return read_transcript(self.run, row.id, with_tokens=with_tokens)
        except InputError:
            if "/" in row.id or files_of(self.run, row.id)[0].exists():
                raise
        return None

    def dialogue(self, row: EpisodeRow) -> Episode | None:
        """With its tokens and at least one context. If None, it is counted as left out."""
        if not (stored := self.transcript(row, with_tokens=True)):
            self.report.left_out["no_transcript"] += 1
            return None
        if (episode := stored.episode).contexts:
            return episode
        if episode.turns:
            self.report.caveats["no_prompt"] += 1
        contexts = rebuilt(stored.instruction, episode.turns, self.config.harness.summary_prompt)
        return episode.model_copy(update={"contexts": contexts})

    def is_trainable(self, row: EpisodeRow) -> bool:
        """If not, it is counted as left out."""
        if row.reward is None:
            self.report.left_out["error"] += 1
        return row.reward is not None

    def count_for_training(self, row: EpisodeRow) -> None:
        self.report.episodes += 1
        if row.phase is Phase.HELDOUT and not self.selection.phase:
            self.report.caveats["heldout"] += 1


def labels(row: EpisodeRow) -> dict[str, Any]:
    return row.model_dump(include=_LABELS)


def _count_lines(path: Path) -> int:
    try:
        with path.open("rb") as file:
            return sum(1 for _ in file)
    except OSError as error:
        raise unreadable(path, error) from None
