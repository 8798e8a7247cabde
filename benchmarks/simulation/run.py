"""One simulated training run, and what came of it."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from benchmarks.simulation import episodes
from benchmarks.simulation.clock import Clock, VirtualLoop
from benchmarks.simulation.hosts import Sample, World
from benchmarks.simulation.learning import Learning
from benchmarks.simulation.scenario import Scenario
from envfarm.cluster.runner import ClusterRunner
from envfarm.controller.activity import Activity
from envfarm.controller.concurrency import task_group
from envfarm.controller.decisions import ErrorBudget
from envfarm.controller.dispatch import Dispatcher
from envfarm.controller.learner import Learner
from envfarm.controller.progress import Progress
from envfarm.controller.timeline import keep_timeline
from envfarm.controller.training import train
from envfarm.formats.shelves import Shelf
from envfarm.policy.learning import TrainerSetup
from envfarm.runs import rows
from envfarm.runs.episode_files import files_of
from envfarm.runs.ledger import episode_id, group_id
from envfarm.runs.writer import RunWriter, recording_the_outcome


class Result(BaseModel):
    episodes: int
    peak_vms: int
    full_seconds: float | None
    """Until 99% of the VMs that were planned ran at once."""
    utilisation: float
    """Of the hosts that are up, from when all could be full until the last group begins."""
    utilisation_with_work: float
    """The same, without the times in which the staleness bound holds all work back."""
    run_seconds: float
    hosts_lost: int
    groups_run_again: int
    staleness_mean: float
    staleness_max: int
    cpu_seconds: float
    """What the controller really used."""
    ray_seconds: float
    """What it was charged besides."""
    longest_stall_seconds: float
    faults: int
    """Episodes that are missing from the record, in it twice, errors, or not trained on once."""
    memory_mib: float = 0.0


def simulate(scenario: Scenario, out: Path) -> Result:
    clock = Clock(scenario.cpu_factor)
    with asyncio.Runner(loop_factory=lambda: VirtualLoop(clock, scenario.fsync_seconds)) as loop:
        world, learning = loop.run(_train(scenario, clock, out))
    cpu_seconds, status = clock.cpu_seconds - clock.ray_seconds, world.runner.status()
    start = world.could_be_full_at
    steady = [each for each in world.samples if start <= each.seconds <= world.last_start]
    trained = learning.staleness.total()
    return Result(
        episodes=trained,
        peak_vms=world.peak_vms,
        full_seconds=world.full_at,
        utilisation=_utilisation(steady),
        utilisation_with_work=_utilisation([each for each in steady if each.has_work]),
        run_seconds=world.now,
        hosts_lost=status.hosts_lost,
        groups_run_again=status.run_again,
        staleness_mean=sum(learning.staleness.elements()) / trained,
        staleness_max=max(row["staleness_max"] for row in rows.read_metrics(out)),
        cpu_seconds=cpu_seconds,
        ray_seconds=clock.ray_seconds,
        longest_stall_seconds=world.longest_stall,
        faults=count_faults(scenario, out, learning.trained),
    )


def _utilisation(samples: list[Sample]) -> float:
    return sum(each.vms for each in samples) / max(sum(each.places for each in samples), 1)


async def _train(scenario: Scenario, clock: Clock, out: Path) -> tuple[World, Learning]:
    """Joins the parts as `controller/run.py` does, once a run's site is open."""
    config, progress, activity = scenario.config(), Progress(), Activity(clock.now)
    assert config.train
    world = World(scenario, clock, runner := ClusterRunner(config))
    writer, tasks = RunWriter(out, config), scenario.hosts * scenario.tasks_per_host
    writer.watch(lambda: {"seconds": round(clock.now(), 3)})
    writer.on_episodes.append(partial(_sweep, clock, out))
    learning: Any = Learning(world)
    learner = Learner(learning, learning, TrainerSetup("simulated", config.train, config.seed, ""))
    budget = ErrorBudget(config.errors.budget, scenario.vms)
    dispatcher = Dispatcher(runner, writer, budget, progress, scenario.max_staleness)
    with recording_the_outcome(writer.finish):
        async with task_group() as group:
            beside = [world.turn(), keep_timeline(writer, progress, activity, clock.now)]
            running = [group.create_task(each) for each in beside]
            parts = [(Shelf(tasks, episodes.task), tasks)]
            await train(config, parts, [], learner, dispatcher, activity)
            for each in running:
                each.cancel()
    return world, learning


def _sweep(clock: Clock, out: Path, recorded: Sequence[rows.EpisodeRow]) -> None:
    """A million files would take longer to delete from a disk than the run takes to simulate."""
    with clock.elsewhere():
        for row in recorded:
            for path in files_of(out, row.id):
                path.unlink()


def count_faults(scenario: Scenario, out: Path, trained: Counter[str]) -> int:
    groups = [
        group_id(rows.Phase.TRAIN, step + 1, number)
        for step in range(scenario.steps)
        for number in range(scenario.groups_per_step)
    ]
    recorded, errors = Counter[str](), 0
    for _, row in rows.read_rows(out / rows.EPISODES):
        recorded[row["id"]] += 1
        errors += row["reward"] is None
    recorded.subtract(episode_id(group, n) for group in groups for n in range(scenario.group_size))
    untrained = sum(abs(trained[group] - 1) for group in groups) * scenario.group_size
    return sum(map(abs, recorded.values())) + errors + untrained
