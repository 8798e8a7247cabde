"""envfarm's tasks as the dataset, environments and reward of TRL's `GRPOTrainer`."""

import asyncio
import json
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import groupby
from typing import Any, Self

from envfarm.adapters.trl_tools import method_for
from envfarm.controller.concurrency import concurrently
from envfarm.controller.decisions import ErrorBudget
from envfarm.env.blocking import Host
from envfarm.env.env import Env, OpenEpisode
from envfarm.env.play import Result
from envfarm.env.settings import Config
from envfarm.episode import Status
from envfarm.errors import ErrorBudgetExceeded, FarmError, InputError
from envfarm.farm.context import workspace_of
from envfarm.formats.shelves import MAX_TASKS
from envfarm.formats.task_set import TaskSet
from envfarm.inputs import naming
from envfarm.task import Task

__all__ = ["TrlEnv"]

_log = logging.getLogger(__name__)


class TrlEnv:
    """Use it in `with`, round the trainer's whole life. It takes the config of an `Env`."""

    def __init__(self, config: Config | None = None) -> None:
        self._env = Env(config)
        self._host = Host(self._env)
        self._budget = ErrorBudget(self._env._stage.config.errors.budget, planned=MAX_TASKS)
        self._tasks: list[tuple[TaskSet, int]] = []
        self._tool_sets: dict[str, str] = {}
        self.factories: dict[str, Callable[[], object]] = {}
        """For `environment_factory`: one for each set of tools in the datasets so far."""

    def __enter__(self) -> Self:
        self._host.open()
        return self

    def __exit__(self, *_: object) -> None:
        self._host.close()

    def dataset(self, tasks: str | os.PathLike[str] | Iterable[Task]) -> Any:
        """For `train_dataset` or `eval_dataset`: a `datasets.Dataset`, with each task checked."""
        try:
            from datasets import Dataset
        except ImportError:
            raise InputError("TrlEnv needs the `trl` extra: pip install '.[trl]'") from None
        chosen = TaskSet.load(tasks) if isinstance(tasks, str | os.PathLike) else TaskSet(tasks)
        if not chosen:
            raise InputError("dataset: was given no tasks")
        return Dataset.from_list([self._row(chosen, n, task) for n, task in enumerate(chosen)])

    def reward(
        self,
        environments: Sequence[object],
        log_metric: Callable[[str, float], None] | None = None,
        **_: object,
    ) -> list[float | None]:
        """For `reward_funcs`. An `error` gives None, which TRL leaves out of the baseline."""
        ours = [each for each in environments if isinstance(each, _Rollout)]
        # TRL lays a group's rollouts side by side.
        groups = [list(group) for _, group in groupby(ours, lambda each: each._task_index)]
        graded = self._host.thread.call(concurrently(map(self._grade, groups)))
        results = {id(rollout): result for group in graded for rollout, result in group.items()}
        errors = [result.error for result in results.values() if result.error is not None]
        if log_metric:
            log_metric("envfarm/error_share", len(errors) / max(len(ours), 1))
        if ours:
            self._count(len(ours), errors)
        return [results[id(each)].reward if id(each) in results else None for each in environments]

    def _row(self, tasks: TaskSet, index: int, task: Task) -> dict[str, object]:
        stage = self._env._stage
        stage.check(task)
        system = stage.harness.system_prompt(task, self._host.thread.call(workspace_of(task)))
        with naming(f"task '{task.name}'"):
            environment = self._environment(stage.harness.toolbox(task).schemas)
        self._tasks.append((tasks, index))
        return {
            "prompt": [
                {"role": "system", "content": system},
                {"role": "user", "content": task.instruction},
            ],
            "task": task.name,
            "task_index": len(self._tasks) - 1,
            "environment": environment,
        }

    def _task(self, name: str, number: int) -> Task:
        """Another `TrlEnv`'s row would pair one task's prompt with another's VM and graders."""
        if number < len(self._tasks):
            tasks, index = self._tasks[number]
            if (task := tasks[index]).name == name:
                return task
        raise InputError(f"task '{name}': its row is not from this TrlEnv's `dataset`")

    def _environment(self, schemas: list[dict[str, Any]]) -> str:
        if (key := json.dumps(schemas)) not in self._tool_sets:
            methods = {schema["function"]["name"]: method_for(schema) for schema in schemas}
            name = self._tool_sets[key] = f"envfarm-{len(self._tool_sets)}"
            self.factories[name] = partial(type("Envfarm", (_Rollout,), methods), self)
        return self._tool_sets[key]

    async def _grade(self, group: list["_Rollout"]) -> dict["_Rollout", Result]:
        results, episodes = {}, {}
        for rollout in group:
            try:
                episodes[rollout] = await rollout._episode()
            except FarmError as error:
                results[rollout] = Result(None, {}, Status.ERROR.value, None, str(error))
        graded = await self._env.grade_group(episodes.values())
        return results | dict(zip(episodes, graded, strict=True))

    def _count(self, episodes: int, errors: list[str]) -> None:
        budget = self._budget
        budget.episodes += episodes
        budget.errors += len(errors)
        if errors:
            _log.warning("%d of %d rollouts have no reward: %r", len(errors), episodes, errors[0])
        if not budget.allows_step(episodes - len(errors)) or budget.exceeded:
            raise ErrorBudgetExceeded(
                f"{budget.errors} of {budget.episodes} rollouts ended in error, which is more"
                f" than errors.budget allows{f'; the last: {errors[-1]}' if errors else ''}"
            )


class _Rollout:
    """TRL shows the model each public method but `reset` as a tool. Subclasses have those."""

    _task_index: int
    _opening: Future[OpenEpisode]

    def __init__(self, owner: TrlEnv) -> None:
        self._owner = owner

    def reset(self, task: str, task_index: int, **_: object) -> None:
        """TRL resets one at a time, so this does not wait: VMs start while the model samples."""
        owner, self._task_index = self._owner, task_index
        self._opening = owner._host.thread.start(owner._env.reset(owner._task(task, task_index)))

    async def _episode(self) -> OpenEpisode:
        return await asyncio.wrap_future(self._opening)

    async def _step(self, name: str, arguments: dict[str, Any]) -> str:
        """On TRL's loop, which starts a turn's calls together. They run in that order."""

        async def step() -> str:
            return (await (await self._episode()).step(name, arguments)).output

        return await asyncio.wrap_future(self._owner._host.thread.start(step()))
