"""Scores the canary of engines that the trainer does not wait for."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from envfarm.config import Sampling
from envfarm.episode import Segment
from envfarm_trainer.remote.canary import Scorer
from envfarm_trainer.thread import WorkerThread

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class LateScorer:
    """It asks the trainer. If that has moved on, it loads the engines' folder in this process."""

    def __init__(self, trainer: Scorer, model: str, sampling: Sampling) -> None:
        self._trainer, self._model, self._sampling = trainer, model, sampling
        self._folder: tuple[int, Path, WorkerThread] | None = None
        self._copy: tuple[Path, PreTrainedModel] | None = None

    def offer(self, version: int, folder: Path, thread: WorkerThread) -> None:
        """`thread` is the one that removes old folders."""
        self._folder, self._copy = (version, folder, thread), None

    async def logprobs(self, segments: Sequence[Segment], version: int) -> list[float] | None:
        if not self._copy and (scores := await self._trainer.logprobs(segments, version)):
            return scores
        if self._folder is None or self._folder[0] != version:
            return None
        _, folder, thread = self._folder
        return await thread.run(self._score, segments, version, folder)

    def _score(self, segments: Sequence[Segment], version: int, folder: Path) -> list[float] | None:
        from envfarm_trainer.serving import reference

        if not folder.exists():
            return None
        if (copy := self._copy) is None or copy[0] != folder:
            with reference.loading(version):
                model = reference.prepare(self._model, self._sampling, folder, None)
            copy = self._copy = folder, model
        return reference.score(copy[1], segments)
