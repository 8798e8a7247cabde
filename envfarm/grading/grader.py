"""The grader plugin interface."""

from collections.abc import Sequence

from pydantic import Field, StrictBool

from envfarm.episode import Score
from envfarm.grading.attempt import Attempt
from envfarm.inputs import Strict
from envfarm.task import Task


class Grader(Strict):
    """Subclass this. The fields are the grader's keys in `task.toml`.

    Return a low score for what the policy did, and raise for anything else: an exception makes
    the episode an `error`. The one exception that is scored, as 0, is `GuestError`.
    """

    weight: float = Field(default=1.0, ge=0, le=1e6, strict=True)
    gate: StrictBool = False
    """Unless this grader scores 1, the reward is 0 and later graders are skipped."""
    timeout: float = Field(default=300.0, gt=0, le=86400, strict=True)
    """Seconds that the submitted code may run, and that the grader's own code may take."""
    cache: StrictBool = False
    """Reuse the score of an identical submission. Only if it depends on the files alone."""

    def check(self, task: Task) -> None:
        """Runs before any VM boots. Raise `ValueError` if the task cannot be graded."""

    def required_models(self) -> Sequence[str]:
        """The names that it passes to `Attempt.model`. A run that lacks one is refused."""
        return ()

    def compares_attempts(self) -> bool:
        """Whether `grade_group` runs in place of `grade`."""
        return type(self).grade_group is not Grader.grade_group

    def extra_calls(self, attempt: Attempt) -> int:
        """Raises its limits on commands, VMs and model requests, which stop one that polls.

        By default it is one for each item of the longest list among its keys, such as its cases.
        """
        return max((len(value) for _, value in self if isinstance(value, list | tuple)), default=0)

    async def grade(self, attempt: Attempt) -> Score:
        """Override this, or `grade_group`."""
        if type(self).grade_group is Grader.grade_group:
            raise NotImplementedError("it defines neither grade nor grade_group")
        [score] = await self.grade_group([attempt])
        return score

    async def grade_group(self, attempts: Sequence[Attempt]) -> Sequence[Score]:
        """Override this to compare a group's attempts. It then runs in place of `grade`."""
        return [await self.grade(attempt) for attempt in attempts]
