"""The training loop: take a step's groups, update, swap the weights, and start more rollouts."""

import asyncio
import logging
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from envfarm.config import RunConfig, Train
from envfarm.controller.activity import Activity
from envfarm.controller.buffer import Buffer, Sampled
from envfarm.controller.concurrency import task_group
from envfarm.controller.curriculum import Curriculum, Pick
from envfarm.controller.decisions import bottleneck, is_due, staleness, worth_training
from envfarm.controller.dispatch import Dispatcher
from envfarm.controller.intake import CheckedShelf
from envfarm.controller.learner import Learner
from envfarm.controller.progress import Stage
from envfarm.episode import Group
from envfarm.errors import EnvfarmError, ErrorBudgetExceeded
from envfarm.formats.shelves import Shelf
from envfarm.runs.packing import AnyGroup, PackedGroup, pack, rewards_of, unpack_all, unpacked
from envfarm.runs.rows import Phase
from envfarm.task import Task

_log = logging.getLogger(__name__)

Row = dict[str, Any]


async def train(
    config: RunConfig,
    parts: Sequence[tuple[Shelf, int]],
    heldout: Sequence[CheckedShelf],
    learner: Learner,
    dispatcher: Dispatcher,
    activity: Activity,
) -> None:
    """`parts` has the tasks of each of the config's parts, and their number."""
    settings = config.train
    assert settings
    shelves, sizes = zip(*parts, strict=True)
    weights = [part.weight for part in config.parts]
    curriculum = Curriculum(sizes, weights, settings.curriculum.floor, config.seed)
    begun = dispatcher.evaluated_steps()
    await _Loop(
        config, settings, shelves, heldout, begun, curriculum, learner, dispatcher, activity
    ).run()


@dataclass(frozen=True)
class _Loop:
    config: RunConfig
    settings: Train
    shelves: Sequence[Shelf]
    heldout: Sequence[CheckedShelf]
    begun: Container[int | None]
    """These steps' evaluations are completed even if a resume has changed the schedule."""
    curriculum: Curriculum
    learner: Learner
    dispatcher: Dispatcher
    activity: Activity

    async def run(self) -> None:
        settings, first = self.settings, self.learner.first_version
        episodes = settings.steps * settings.groups_per_step * self.config.group_size
        async with task_group() as tasks:
            with self.dispatcher.progress.stage("training", episodes) as stage:
                buffer = Buffer(settings, self.curriculum, partial(self._sample, stage), tasks)
                for version in range(first):
                    buffer.admit(version)
                    await buffer.take()
                self.activity.lap()
                evaluation = tasks.create_task(self._evaluate(first))
                buffer.admit(first)
                for step in range(first + 1, settings.steps + 1):
                    row = await self._take_step(step, buffer, evaluation)
                    evaluation = tasks.create_task(self._evaluate(step))
                    buffer.admit(step)
                    await self._record(step, row)

    async def _sample(self, stage: Stage, pick: Pick, step: int, number: int) -> Sampled:
        _, task = self.shelves[pick.part].get(pick.number)
        size, dispatcher = self.config.group_size, self.dispatcher
        if number >= self.settings.groups_per_step and stage.total:
            stage.total += size
        if step <= self.learner.first_version:
            stage.done += size
            return Sampled(dispatcher.recorded_rewards(task, Phase.TRAIN, step, number), None)
        group = await dispatcher.run_group(
            task, size, Phase.TRAIN, step, number, stage, partial(self._penalise, task)
        )
        return Sampled([reward for reward in rewards_of(group) if reward is not None], group)

    async def _penalise(self, task: Task, group: AnyGroup) -> AnyGroup:
        if not self.settings.kl_penalty:
            return group
        with self.activity.busy("trainer"):
            amended = await self.learner.with_kl_penalty(unpacked(group))
        return pack(task, amended) if isinstance(group, PackedGroup) else amended

    async def _evaluate(self, step: int) -> None:
        heldout, steps = self.config.heldout, self.settings.steps
        if heldout and (step == 0 or step in self.begun or is_due(step, heldout.every, steps)):
            title = "held-out, " + {0: "before", steps: "after"}.get(step, f"step {step}")
            size = heldout.group_size
            await self.dispatcher.evaluate(self.heldout, size, Phase.HELDOUT, step, title)

    async def _take_step(self, step: int, buffer: Buffer, evaluation: asyncio.Task[None]) -> Row:
        now = asyncio.get_running_loop().time
        started = now()
        groups = await unpack_all([each.group for each in await buffer.take() if each.group])
        self._stop_in_an_outage(groups)
        # A held-out score is that of one version, so the weights stay until it is known.
        await evaluation
        sampled = now()
        places, uses_hints = self.settings.groups_per_step, self.settings.feedback.weight > 0
        batch = worth_training(groups, places, uses_hints)
        with self.activity.busy("trainer"):
            metrics = await self.learner.trainer.step(batch)
        trained = now()
        with self.activity.busy("sampler"):
            metrics |= await self.learner.swap(step)
        seconds = {
            "wait_seconds": sampled - started,
            "train_seconds": trained - sampled,
            "swap_seconds": now() - trained,
        }
        return self._describe_groups(step, groups, batch) | metrics | self._pace(seconds, groups)

    def _stop_in_an_outage(self, groups: list[Group]) -> None:
        budget = self.dispatcher.budget
        if not budget.allows_step(sum(len(group.scored) for group in groups)):
            raise ErrorBudgetExceeded(
                f"every episode of {budget.empty_steps} steps in a row ended in error."
                f" The last: {groups[-1].episodes[-1].error}"
            )

    def _describe_groups(self, step: int, groups: list[Group], batch: list[Group]) -> Row:
        # With the groups that were replaced, or the curve would hide what the model has mastered.
        scored = [episode for group in groups for episode in group.scored]
        stalenesses = (staleness(episode, step) for group in batch for episode in group.scored)
        return {
            "step": step,
            "reward_mean": fmean(episode.reward or 0 for episode in scored) if scored else None,
            "staleness_max": max(stalenesses, default=0),
            "episodes": len(scored),
            "errors": sum(len(group.episodes) for group in groups) - len(scored),
            "replaced_groups": len(groups) - len(batch),
            "passed_over": self.curriculum.passed_over,
        }

    def _pace(self, seconds: dict[str, float], groups: list[Group]) -> Row:
        whole, busy = self.activity.lap()
        figures = seconds | {"step_seconds": whole} | {f"busy_{s}": busy[s] for s in busy}
        slowest = bottleneck(
            busy, seconds["wait_seconds"] / whole, seconds["swap_seconds"] / whole, groups
        )
        return {name: round(value, 3) for name, value in figures.items()} | {"bottleneck": slowest}

    async def _record(self, step: int, row: Row) -> None:
        settings, writer = self.settings, self.dispatcher.writer
        writer.add_metrics(row)
        _log.info("step %d/%d: %s", step, settings.steps, _describe(row))
        if row.get("skipped"):
            _log.warning("step %d changed no weights: its loss or gradient was not finite", step)
        if is_due(step, settings.checkpoint_every, settings.steps):
            with self.activity.busy("trainer"):
                await writer.add_checkpoint(step, self.learner.trainer.save)
            if settings.hand_over:
                await _hand_over(Path(settings.hand_over), writer.checkpoints.path(step))


async def _hand_over(release_dir: Path, checkpoint: Path) -> None:
    from envfarm.runs.handover import hand_over

    name = f"{checkpoint.absolute().parents[1].name}-{checkpoint.name}"
    try:
        candidate = await asyncio.to_thread(hand_over, release_dir, checkpoint, name)
    except (EnvfarmError, OSError) as error:
        _log.warning("%s was not handed over: %s", checkpoint.name, error)
    else:
        _log.info("handed %s over as %s", checkpoint.name, candidate)


def _describe(row: Row) -> str:
    reward = "none" if row["reward_mean"] is None else f"{row['reward_mean']:.2f}"
    return (
        f"reward {reward}, mismatch KL {row['mismatch_kl']:.1e}, staleness {row['staleness_max']},"
        f" bottleneck {row['bottleneck']}"
    )
