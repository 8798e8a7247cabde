"""The grader plugin interface."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cached_property

from pydantic import Field, StrictBool

from envfarm.diff import unified_diff
from envfarm.episode import Episode, Score
from envfarm.errors import GuestError
from envfarm.farm.farm import Farm
from envfarm.farm.trees import put_tree
from envfarm.farm.vm import VM
from envfarm.inputs import Strict
from envfarm.task import TESTS, WORKSPACE, Task


class Attempt:
    """One rollout, as a grader sees it."""

    def __init__(self, task: Task, episode: Episode, farm: Farm) -> None:
        self.task = task
        self.episode = episode
        self._farm = farm

    @cached_property
    def diff(self) -> str:
        """The policy's changes to the workspace, as a unified diff."""
        return unified_diff(self.task.workspace, self.episode.submission)

    @asynccontextmanager
    async def vm(self, *, tests: bool = True, standby: Sequence[str] = ()) -> AsyncIterator[VM]:
        """A fresh clone that holds the submitted workspace, and the hidden tests at `/tests`.

        Pass `tests=False` to keep them from the submitted code. For `standby`, see `Farm.snapshot`.
        """
        snapshot = await self._farm.snapshot(self.task, standby=standby)
        egress = tuple(self.task.network.grading)
        async with self._farm.restore(replace(snapshot, egress=egress)) as vm:
            if tests and self.task.tests:
                await put_tree(vm, TESTS, self.task.tests)
            try:
                await put_tree(vm, WORKSPACE, self.episode.submission)
            except (OSError, ValueError) as error:
                # The policy chose these files, so this must cost it the score.
                raise GuestError(f"the submitted files cannot be written: {error}") from None
            yield vm


class Grader(Strict):
    """Subclass this. The fields are the grader's keys in `task.toml`.

    Return a low score for what the policy did, and raise for anything else: an exception makes
    the episode an `error`. The one exception that is scored, as 0, is `GuestError`.
    """

    weight: float = Field(default=1.0, ge=0, strict=True)
    gate: StrictBool = False
    """Unless this grader scores 1, the reward is 0."""
    timeout: float = Field(default=300.0, gt=0, le=86400, strict=True)
    """Seconds that the submitted code may run, and that the grader's own code may take."""
    cache: StrictBool = False
    """Reuse the score of an identical submission. Only if it depends on the files alone."""

    def check(self, task: Task) -> None:
        """Runs before any VM boots. Raise `ValueError` if the task cannot be graded."""

    @abstractmethod
    async def grade(self, attempt: Attempt) -> Score: ...

    async def grade_group(self, attempts: Sequence[Attempt]) -> Sequence[Score]:
        """Override this to compare a group's attempts. It then runs in place of `grade`."""
        return [await self.grade(attempt) for attempt in attempts]
