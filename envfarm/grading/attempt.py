"""What a grader is given: a rollout, machines that hold its work, and the run's models."""

import copy
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from envfarm.diff import unified_diff
from envfarm.episode import Episode
from envfarm.errors import GuestError, InputError, ModelError
from envfarm.farm.farm import Farm
from envfarm.farm.snapshot import Snapshot
from envfarm.farm.stopwatch import waiting_on_farm
from envfarm.farm.trees import date_in_order, put_tree
from envfarm.farm.vm import VM, StandbyError, start_standby
from envfarm.files import File, Submission
from envfarm.grading.links import without_links_to_tests
from envfarm.policy.chat import ChatModel, Completion
from envfarm.policy.models import Models
from envfarm.task import TESTS, Task

_STANDBY_SECONDS = 120


class Attempt:
    """One rollout, as a grader sees it."""

    def __init__(
        self,
        task: Task,
        episode: Episode,
        farm: Farm,
        models: Models | None = None,
        carried: Snapshot | None = None,
    ) -> None:
        """Made by envfarm. `carried` is the policy's machine, if the task carries that."""
        self.task = task
        self.episode = episode
        self._farm = farm
        self._models = models or Models({})
        self._carried = carried

    @cached_property
    def diff(self) -> str:
        """The policy's changes to the workspace, as a unified diff."""
        return unified_diff(self.task.workspace, self.episode.submission)

    def model(self, name: str) -> ChatModel:
        """The model that the run's config has under `[models.NAME]`."""
        try:
            return _Untimed(self._models.get(name))
        except InputError as error:
            raise ModelError(str(error)) from None

    def elsewhere(self, task: Task) -> Self:
        """An attempt whose VMs are clean machines of another task. Not public."""
        other = copy.copy(self)
        other.task, other._carried = task, None
        other.episode = self.episode.model_copy(update={"submission": Submission()})
        vars(other).pop("diff", None)
        return other

    @asynccontextmanager
    async def vm(self, *, tests: bool = True, standby: Sequence[str] = ()) -> AsyncIterator[VM]:
        """A fresh machine that holds what the task carries, and the hidden tests at `/tests`.

        Pass `tests=False` to keep them from the submitted code. For `standby`, see `Farm.snapshot`.
        """
        snapshot = self._carried or await self._farm.snapshot(self.task, standby=standby)
        egress = tuple(self.task.network.grading)
        async with self._farm.restore(replace(snapshot, egress=egress)) as vm:
            if self._carried:
                await self._prepare_carried(vm, tests, standby)
            else:
                await self._prepare_clone(vm, tests)
            yield vm

    async def _prepare_clone(self, vm: VM, tests: bool) -> None:
        submission = Submission.of(self.episode.submission)
        changes: Mapping[str, File | None] = submission
        if tests and self.task.tests:
            await put_tree(vm, TESTS, self.task.tests)
            changes = without_links_to_tests(submission, vm.workspace)
        with _blaming_the_policy("the submitted files cannot be written"):
            await put_tree(vm, vm.workspace, changes, owned=True)
            await date_in_order(vm, submission.order)

    async def _prepare_carried(self, vm: VM, tests: bool, standby: Sequence[str]) -> None:
        with _blaming_the_policy("the machine cannot be made ready"):
            await put_tree(vm, "/", {TESTS.strip("/"): None})
        if standby:
            await self._start_standby(vm, standby)
        if tests and self.task.tests:
            with _blaming_the_policy("the machine cannot be made ready"):
                await put_tree(vm, TESTS, self.task.tests)

    async def _start_standby(self, vm: VM, standby: Sequence[str]) -> None:
        try:
            await start_standby(vm, standby, _STANDBY_SECONDS)
        except (OSError, ValueError, StandbyError) as error:
            # If it cannot start on an untouched machine either, this raises the task's own fault.
            async with self._farm.restore(await self._farm.snapshot(self.task, standby=standby)):
                pass
            raise GuestError(f"the machine cannot be made ready: {error}") from None


@contextmanager
def _blaming_the_policy(symptom: str) -> Iterator[None]:
    """The policy chose what is on this machine, so a failure must cost it the score."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise GuestError(f"{symptom}: {error}") from None


class _Untimed:
    """A model has a queue and deadlines of its own, so its time is not the grader's."""

    def __init__(self, model: ChatModel) -> None:
        self._model = model

    async def complete(self, *arguments: Any, **options: Any) -> Completion:
        with waiting_on_farm():
            return await self._model.complete(*arguments, **options)
