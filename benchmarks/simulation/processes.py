"""Runs each simulation in a process that has done nothing else, under a memory guard."""

import os
import resource
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.simulation.run import Result, simulate
from benchmarks.simulation.scenario import Scenario

GUARD_MIB = 6144


def alone(scenario: Scenario) -> Result:
    with _processes() as start:
        return _guarded(start(scenario))


def side_by_side(small: Scenario, large: Scenario) -> tuple[list[Result], Result]:
    """The small one runs again and again on the large one's core, so that noise hits both alike."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with _processes() as start:
        running = start(large)
        baselines = [_guarded(start(small))]
        while not running.done():
            baselines.append(_guarded(start(small)))
        return baselines, running.result()


@contextmanager
def _processes() -> Iterator[Callable[[Scenario], Future[Result]]]:
    with (
        tempfile.TemporaryDirectory(prefix="envfarm-simulation-") as scratch,
        ProcessPoolExecutor(2, max_tasks_per_child=1) as pool,
    ):
        yield lambda each: pool.submit(_measured, each, Path(tempfile.mkdtemp(dir=scratch), "run"))


def _measured(scenario: Scenario, out: Path) -> Result:
    before = psutil.Process().memory_info().rss / 2**20
    result = simulate(scenario, out)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return result.model_copy(update={"memory_mib": peak - before})


def _guarded(future: Future[Result]) -> Result:
    """From outside, as a process whose allocations fail under an rlimit can hang."""
    while wait([future], timeout=0.5).not_done:
        with suppress(psutil.NoSuchProcess):
            sizes = {each: each.memory_info().rss >> 20 for each in psutil.Process().children()}
            if (mib := sum(sizes.values())) > GUARD_MIB:
                # The pool then ends the others.
                max(sizes, key=sizes.__getitem__).kill()
                sys.exit(f"stopped at {mib} MiB, over the guard of {GUARD_MIB}")
    return future.result()
