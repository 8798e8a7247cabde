"""Sends groups out, and records each as it comes back."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple, TypeVar

from envfarm.controller.concurrency import task_group
from envfarm.controller.decisions import ErrorBudget
from envfarm.controller.group import GroupCut, GroupRequest, Runner
from envfarm.controller.intake import CheckedShelf, known_size, wait_for
from envfarm.controller.progress import Progress, Stage
from envfarm.controller.resuming import task_digest
from envfarm.episode import Episode, Group
from envfarm.errors import BudgetSpent, ErrorBudgetExceeded
from envfarm.formats.shelves import Chain
from envfarm.runs.ledger import episode_id, group_id
from envfarm.runs.packing import AnyGroup, PackedGroup, rewards_of, unpacked
from envfarm.runs.reader import read_episode
from envfarm.runs.rows import Phase
from envfarm.runs.writer import RunWriter
from envfarm.task import Task

_log = logging.getLogger(__name__)

_GROWTH_SECONDS = 0.5

T = TypeVar("T")
Finish = Callable[[AnyGroup], Awaitable[AnyGroup]]


class _Place(NamedTuple):
    group: str
    phase: Phase
    step: int | None
    size: int


@dataclass(frozen=True)
class Dispatcher:
    runner: Runner
    writer: RunWriter
    budget: ErrorBudget
    progress: Progress
    max_staleness: int = 0

    async def run_group(
        self,
        task: Task,
        size: int,
        phase: Phase,
        step: int | None,
        number: int,
        stage: Stage,
        finish: Finish | None = None,
    ) -> AnyGroup:
        """Runs no episode that is recorded. `finish` amends the new ones before they are."""
        name, ledger = group_id(phase, step, number), self.writer.ledger
        episodes = []
        if record := ledger.groups.get(name):
            ledger.check_task(name, task.name, task_digest(task))
            ids = (episode_id(name, member) for member in record.members)
            episodes = [
                read_episode(self.writer.path, id_, with_tokens=True).episode for id_ in ids
            ]
            stage.done += len(episodes)
        new = await self._run_the_rest(_Place(name, phase, step, size), task, stage, finish)
        if isinstance(new, PackedGroup) and not episodes:
            return new.recorded()
        episodes += unpacked(new).episodes
        return Group(id=name, task=task.name, episodes=sorted(episodes, key=lambda e: e.id))

    def recorded_rewards(
        self, task: Task, phase: Phase, step: int | None, number: int
    ) -> list[float]:
        """Of the scored episodes of a group that was recorded before the run was resumed."""
        name, ledger = group_id(phase, step, number), self.writer.ledger
        if name not in ledger.groups:
            ledger.refuse(f"its checkpoint was trained on group {name}, which has no rows")
        ledger.check_task(name, task.name, task_digest(task))
        return ledger.groups[name].scored

    def evaluated_steps(self) -> set[int | None]:
        """Those whose held-out evaluation had begun before the run was resumed."""
        records = self.writer.ledger.groups.values()
        return {record.step for record in records if record.phase is Phase.HELDOUT}

    async def _run_the_rest(
        self, place: _Place, task: Task, stage: Stage, finish: Finish | None = None
    ) -> AnyGroup:
        record = self.writer.ledger.groups.get(place.group)
        recorded = frozenset(record.members if record else ())
        if len(recorded) >= place.size:
            return Group(id=place.group, task=task.name, episodes=[])
        self.writer.begin_work()
        digest = task_digest(task)
        step = place.step or 0
        # A held-out score is that of one version.
        version = max(step - 1 - self.max_staleness, 0) if place.phase is Phase.TRAIN else step
        request = GroupRequest(
            id=place.group, task=task, size=place.size, recorded=recorded, due=step, version=version
        )
        try:
            group = await self.runner.run_group(request)
        except GroupCut as cut:
            await self._record(place, task, digest, cut.group, stage)
            raise
        if finish:
            group = await finish(group)
        await self._record(place, task, digest, group, stage)
        return group

    async def _record(
        self, place: _Place, task: Task, digest: str | None, group: AnyGroup, stage: Stage
    ) -> None:
        if place.phase is Phase.TRAIN:
            await self.writer.add_training_group(task, group, place.step, digest)
        else:
            self.writer.add_group(task, group, place.phase, place.step, digest)
        stage.done += len(rewards := rewards_of(group))
        if None in rewards:
            charge(self.budget, unpacked(group).episodes)
        else:
            self.budget.episodes += len(rewards)

    async def evaluate(
        self, shelves: Sequence[CheckedShelf], size: int, phase: Phase, step: int | None, title: str
    ) -> None:
        """Passes over what is recorded, whose tasks `check_evaluated` has compared."""
        tasks, numbers = Chain(shelves), count()
        total, scored = 0.0, 0

        def planned() -> int | None:
            return (known := known_size(shelves)) and known * size

        async def work(stage: Stage) -> BudgetSpent | None:
            nonlocal total, scored
            while await wait_for(tasks, number := next(numbers)):
                stage.total = stage.total or planned()
                place = _Place(group_id(phase, step, number), phase, step, size)
                record = self.writer.ledger.groups.get(place.group)
                rewards = record.scored if record else []
                stage.done += len(record.members) if record else 0
                if not record or len(record.members) < size:
                    try:
                        new = await self._run_the_rest(place, tasks.get(number)[1], stage)
                    except BudgetSpent as spent:
                        # Raising it would cancel the episodes that other workers are grading.
                        return spent
                    rewards += [reward for reward in rewards_of(new) if reward is not None]
                total += sum(rewards)
                scored += len(rewards)
                stage.detail = f"mean reward {total / scored:.3f}" if scored else ""
            return None

        def workers() -> int:
            # Twice what fills the farm, since a group's last episode keeps its worker.
            capacity = self.runner.capacity
            return min(known_size(shelves) or capacity, 2 * math.ceil(capacity / size))

        with self.progress.stage(title, planned()) as stage:
            endings = await _as_many_as(workers, partial(work, stage))
        if spent := next(filter(None, endings), None):
            raise spent
        _log.info("%s: %s", title, stage.detail or "nothing was scored")


async def _as_many_as(
    wanted: Callable[[], int], work: Callable[[], Coroutine[None, None, T]]
) -> list[T]:
    """Adds workers as hosts join, until the first finds nothing left to do.

    When hosts leave, the workers that are left over wait their turn in the runner.
    """
    workers: list[asyncio.Task[T]] = []
    ending = asyncio.Event()
    async with task_group() as group:
        while not ending.is_set():
            while len(workers) < max(wanted(), 1):
                workers.append(group.create_task(work()))
                workers[-1].add_done_callback(lambda _: ending.set())
            with suppress(TimeoutError):
                async with asyncio.timeout(_GROWTH_SECONDS):
                    await ending.wait()
    return [worker.result() for worker in workers]


def charge(budget: ErrorBudget, episodes: Sequence[Episode]) -> None:
    failed = [episode for episode in episodes if episode.reward is None]
    for episode in failed:
        _log.warning("error in %s (%s): %s", episode.id, episode.task, episode.error)
    budget.episodes += len(episodes)
    budget.errors += len(failed)
    if failed and budget.exceeded:
        raise ErrorBudgetExceeded(
            f"{budget.errors} of {budget.episodes} episodes ended in error, which is"
            f" over errors.budget ({budget.share:g}). The last: {failed[-1].error}"
        )
