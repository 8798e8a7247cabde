"""Plays a task's solution and an empty attempt, several times, and searches its VM."""

import asyncio
from collections.abc import Callable

from envfarm.authoring.validation import rewards
from envfarm.authoring.validation.leaks import LeakFinder
from envfarm.authoring.validation.lineup import Lineup, line_up
from envfarm.authoring.validation.network import network_faults
from envfarm.authoring.validation.verdict import Fault, Kind, Verdict
from envfarm.config import RunConfig
from envfarm.controller.concurrency import concurrently
from envfarm.controller.group import GroupRequest, GroupRunner
from envfarm.episode import Episode, Group
from envfarm.errors import FarmError, InputError
from envfarm.farm.farm import Farm
from envfarm.files import Submission
from envfarm.policy.models import Models
from envfarm.policy.oracle import OraclePolicy
from envfarm.policy.scripted import NoopPolicy
from envfarm.task import Task

DEFAULT_REPEATS = 3

_NO_SOLUTION = "it has no solution, so nothing shows that it can be solved; add one in solution/"


class Validator:
    """Share one between tasks: it bounds their episodes, and searches each snapshot only once.

    With `stop_early`, a task that fails its first round costs no more. `record` gets each group.
    """

    def __init__(
        self,
        farm: Farm,
        config: RunConfig,
        models: Models | None = None,
        *,
        repeats: int = DEFAULT_REPEATS,
        stop_early: bool = False,
        record: Callable[[Task, Group], None] = lambda task, group: None,
    ) -> None:
        if repeats < 1:
            raise ValueError("repeats must be at least 1")
        self.farm = farm
        self.config = config
        self.models = models or Models({})
        self.repeats = repeats
        self.stop_early = stop_early
        self.record = record
        self.seats = asyncio.Semaphore(config.concurrency)
        self.leaks = LeakFinder(farm)

    async def check(self, task: Task, label: str = "task") -> Verdict:
        """`label` starts the ids of its episodes. Raises `InputError` for a bad grader."""
        return await _Check(self, task, label).run()


class _Check:
    def __init__(self, validator: Validator, task: Task, label: str) -> None:
        self._validator = validator
        self._task = task
        self._label = label
        self._lineup: Lineup = line_up(task, validator.models)
        self._verdict = Verdict(task.name, unchecked=list(self._lineup.unchecked))
        self._solution: list[Episode] = []
        self._nothing: list[Episode] = []

    async def run(self) -> Verdict:
        if not self._task.solution:
            self._verdict.faults.append(Fault(Kind.NO_SOLUTION, _NO_SOLUTION))
        if await self._starts():
            for step in (self._check_rewards, self._check_leaks, self._check_judges):
                if self._goes_on:
                    await step()
        return self._verdict

    @property
    def _goes_on(self) -> bool:
        return self._verdict.passed or not self._validator.stop_early

    async def _starts(self) -> bool:
        """Otherwise every episode would run a set-up that fails, and then retry it."""
        try:
            async with self._validator.seats:
                await self._validator.farm.snapshot(self._task)
        except (FarmError, InputError) as error:
            message = "its VM does not start, so nothing else was checked"
            self._verdict.faults.append(Fault(Kind.ERROR, message, str(error)))
            return False
        return True

    async def _check_rewards(self) -> None:
        if not (task := self._lineup.exact):
            return
        validator, verdict = self._validator, self._verdict
        first = 1 if validator.stop_early else validator.repeats
        faults = await self._repeat(task, range(first))
        if not faults:
            faults = await self._repeat(task, range(first, validator.repeats))
        if validator.repeats == 1:
            verdict.unchecked.append("whether repeats agree: there was only one")
        verdict.faults += faults
        if self._goes_on and self._solution and all(e.reward != 1 for e in self._solution):
            async with validator.seats:
                verdict.faults[:0] = await network_faults(validator.farm, validator.config, task)

    async def _repeat(self, task: Task, numbers: range) -> list[Fault]:
        """Adds these repeats, and returns the faults of all of them so far."""
        for solution, nothing in await concurrently(self._play_both(task, n + 1) for n in numbers):
            self._solution += solution
            self._nothing += nothing
        self._verdict.solution = [episode.reward for episode in self._solution]
        self._verdict.nothing = [episode.reward for episode in self._nothing]
        return list(rewards.faults_of(self._solution, self._nothing, not self._lineup.exact_pays))

    async def _check_leaks(self) -> None:
        solved = next((e.submission for e in self._solution if e.reward), Submission())
        async with self._validator.seats:
            await self._validator.leaks.check(self._task, solved, self._verdict)

    async def _check_judges(self) -> None:
        """Once, as a judge's noise is not the task's flakiness."""
        if task := self._lineup.judged:
            solution, nothing = await self._play_both(task, "judged")
            self._verdict.faults += rewards.judged_faults(solution, nothing)
            self._verdict.notes += rewards.judged_notes(solution, nothing)

    async def _play_both(self, task: Task, name: object) -> list[list[Episode]]:
        """The solution's episode, if there is one, and the empty attempt's."""
        policies = ((OraclePolicy, f"oracle-{name}"), (NoopPolicy, f"noop-{name}"))
        return await concurrently(self._play(task, kind, id_) for kind, id_ in policies)

    async def _play(self, task: Task, kind: type[NoopPolicy], name: str) -> list[Episode]:
        if kind is OraclePolicy and not task.solution:
            return []
        validator = self._validator
        policy = kind("", validator.config.sampling)
        # A runner of its own has an empty score cache, so every repeat is really graded.
        runner = GroupRunner(validator.farm, policy, validator.config, validator.models)
        async with validator.seats:
            request = GroupRequest(id=f"{self._label}-{name}", task=task, size=1)
            group = await runner.run_group(request)
        validator.record(self._task, group)
        return group.episodes
