"""Deletes the transcripts and submissions that `[keep]` does not ask for, a group at a time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from envfarm.config.retention import Retention
from envfarm.runs.episode_files import remove_files


class Pruner:
    def __init__(self, run: Path, keep: Retention) -> None:
        self._run = run
        self._keep = keep
        self._waiting: defaultdict[int, list[str]] = defaultdict(list)
        self._checkpoint = 0

    def offer(self, ids: Iterable[str], step: int | None, rewards: Sequence[float | None]) -> None:
        """A whole group, once its rows are written. It goes now, later or never."""
        if self._is_wanted(step, rewards):
            return
        if step is None or self._is_past(step):
            remove_files(self._run, ids)
        else:
            self._waiting[step] += ids

    def advance(self, checkpoint: int) -> list[str]:
        """The episodes to remove now, as a resume needs no tokens up to the newest checkpoint."""
        self._checkpoint = checkpoint
        past = list(filter(self._is_past, self._waiting))
        return [id_ for step in past for id_ in self._waiting.pop(step)]

    def _is_past(self, step: int) -> bool:
        return step <= self._checkpoint - self._keep.last_steps

    def _is_wanted(self, step: int | None, rewards: Sequence[float | None]) -> bool:
        if step is not None and self._keep.every and step % self._keep.every == 0:
            return True
        return {
            "all": True,
            "unsolved": any(reward != 1 for reward in rewards),
            "errors": None in rewards,
            "none": False,
        }[self._keep.transcripts]
