"""What a set's size costs before its first rollout: `python -m benchmarks.task_sets`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import NamedTuple

import psutil

from benchmarks.measure import ENVFARM, GUARD_MIB, verdict
from envfarm import Task, TaskSet
from envfarm.policy.protocol import Conversation, Prompt
from envfarm.policy.scripted import NoopPolicy

SMALL, LARGE = 10, 100_000
MARK = "a rollout has its VM"


class Announcing(NoopPolicy):
    def converse(self, prompt: Prompt) -> Conversation:
        print(MARK, flush=True)
        return super().converse(prompt)


def make(number: int, random: Random) -> Task:
    """About 2 KiB in three files."""
    factor, padding = random.randint(2, 999), "# A line of the module.\n" * 40
    return Task(
        name=f"times-{number}",
        instruction=f"Make scale(n) in maths.py return n times {factor}.",
        workspace={"maths.py": f"{padding}def scale(n): ...\n"},
        solution={"maths.py": f"{padding}def scale(n): return n * {factor}\n"},
        tests={"test_it.py": f"from maths import *\ndef test(): assert scale(1) == {factor}\n"},
        graders=[{"type": "pytest"}],
    )


def generated() -> TaskSet:
    return TaskSet.generate(make, int(os.environ["COUNT"]))


def yielded() -> Iterator[Task]:
    yield from generated()


def saved(path: Path, count: int) -> str:
    TaskSet.generate(make, count).save(path)
    return str(path)


SOURCES: dict[str, Callable[[Path, int], str]] = {
    "TaskSet.generate": lambda *_: f"{__file__}:generated",
    "a generator": lambda *_: f"{__file__}:yielded",
    "JSONL": lambda scratch, count: saved(scratch / "tasks.jsonl", count),
    "folders": lambda scratch, count: saved(scratch / "tasks", count),
}


class Cost(NamedTuple):
    first_rollout: float
    all_checked: float
    peak_mib: float
    """Of the controller, up to the check of its last task. The VMs are the same for both."""


def cost_of(source: Callable[[Path, int], str], count: int) -> Cost:
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--tasks", source(Path(scratch), count), "--out", f"{scratch}/run"]
        argv = [*ENVFARM, "run", *options, "--policy", f"{__file__}:Announcing"]
        environment = os.environ | {"COUNT": str(count), "PYTHONPATH": os.getcwd()}
        started = time.monotonic()
        with subprocess.Popen(
            argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment, text=True
        ) as run:
            try:
                cost = watch(run, started)
            finally:
                run.terminate()
                run.communicate()
        if json.loads(Path(scratch, "run/run.json").read_text())["status"] == "failed":
            sys.exit("the run failed")
        return cost


def watch(run: "subprocess.Popen[str]", started: float) -> Cost:
    first, peak = 0.0, 0.0
    for line in run.stdout or ():
        with suppress(psutil.Error):
            peak = max(peak, psutil.Process(run.pid).memory_info().rss / 2**20)
        if MARK in line:
            first = first or time.monotonic() - started
        if peak > GUARD_MIB or f"checked all {LARGE}" in line:
            break
    return Cost(first or float("inf"), time.monotonic() - started, peak)


def main() -> bool:
    # Builds the image and the snapshots, if they are missing.
    cost_of(SOURCES["JSONL"], 1)
    met = []
    for name, source in SOURCES.items():
        small, large = cost_of(source, SMALL), cost_of(source, LARGE)
        more_mib = large.peak_mib - small.peak_mib
        claim = (
            f"{name}: first rollout at {large.first_rollout:.1f} s"
            f" ({large.first_rollout / small.first_rollout:.1f}x a set of {SMALL}),"
            f" all checked at {large.all_checked:.0f} s, {more_mib:.0f} MiB more"
        )
        met.append(verdict(claim, large.first_rollout < 5 and more_mib < 300))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
