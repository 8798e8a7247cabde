"""Times a side in a process of its own, so that each has its own peak memory."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

from benchmarks.sampler.sides import Clock
from benchmarks.sampler.workload import Rollout, Shape
from envfarm.config import Sampling

Side = Callable[[str, Sampling, list[Rollout], Clock], None]


@dataclass(frozen=True)
class Case:
    title: str
    model: str
    shape: Shape
    target: float
    threads: int | None
    repeats: int


@dataclass(frozen=True)
class Result:
    rollouts: list[Rollout]
    seconds: float
    peak_mib: float

    def __str__(self) -> str:
        return f"{len(self.rollouts) / self.seconds:.3g} episodes/s, peak {self.peak_mib:.0f} MiB"


def run(side: Side, case: Case, rollouts: list[Rollout], cpu_time: bool) -> Result:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        result = process.submit(_best_of, side, case, rollouts, cpu_time).result()
    print(f"     {side.__name__}: {result}", flush=True)
    return result


def _best_of(side: Side, case: Case, rollouts: list[Rollout], cpu_time: bool) -> Result:
    now, times = time.process_time if cpu_time else time.perf_counter, []

    @contextmanager
    def clock() -> Iterator[None]:
        started = now()
        yield
        times.append(now() - started)

    for _ in range(case.repeats):
        played = deepcopy(rollouts)
        side(case.model, Sampling(dtype="float32", threads=case.threads), played, clock)
    peak_kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return Result(played, min(times), int(peak_kib) / 1024)
