"""What Ray costs on one node: `python -m benchmarks.cluster [--groups N] [--repeats N] [CASE]`.

One evaluation on real VMs runs without `[cluster]` and with `cluster.address = "local"`, in turns.
The rate is taken from the first recorded group until the last ones have begun.
Ray calls outside addresses, so the measuring is done in a namespace that has only loopback.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import psutil
import tomli_w

from benchmarks.measure import ENVFARM, verdict
from benchmarks.sealing import SEALED
from envfarm.episode import Status
from envfarm.paths import bundled
from envfarm.plugins import load_reference
from envfarm.runs.rows import EPISODES, read_episodes

LEAST_RATIO = 0.9
GROUP_SIZE, CONCURRENCY = 4, 8
# Fewer leave no steady stretch to time, and the demo has no more tasks.
LEAST_GROUPS, GROUPS, MOST_GROUPS = 8, 32, 56
CASES = ("oracle", "hf")
DEMO = tomllib.loads((bundled("tasks") / "demo.toml").read_text())
_POLL_SECONDS = 0.02


class Sample(NamedTuple):
    seconds: float
    episodes: int
    cpu: dict[str, float]
    """Seconds so far, by the kind of process."""


class Result(NamedTuple):
    rate: float
    fixed_seconds: float
    """The whole command, less its episodes at that rate."""
    whole_seconds: float
    cpu_ms: dict[str, float]
    """For each episode."""
    rewards: list[float | None]


def write_tasks(path: Path, count: int) -> Path:
    tasks = islice(load_reference(f"{bundled('tasks') / 'bugfix.py'}:train")(), count)
    path.write_text("".join(f"{task.model_dump_json(exclude_unset=True)}\n" for task in tasks))
    return path


def cpu_seconds(controller: psutil.Process) -> dict[str, float]:
    """A VMM that has ended is counted among the children of the process that reaped it."""
    used: dict[str, float] = defaultdict(float)
    for process in (controller, *controller.children(recursive=True)):
        with suppress(psutil.Error):
            times, name = process.cpu_times(), process.name()
            if process == controller:
                kind = "controller"
            elif name.startswith(("qemu", "firecracker")):
                kind = "VMs"
            else:
                is_ours = name.startswith("ray::") and not name.endswith("Agent")
                kind = "actors" if is_ours else "Ray"
            used[kind] += times.user + times.system
            used["VMs"] += times.children_user + times.children_system
    return used


def run(out: Path, policy: str, groups: int, on_ray: bool) -> Result:
    settings = {key: DEMO[key] for key in ("limits", "sampling")}
    tasks = write_tasks(out.with_suffix(".jsonl"), groups)
    settings |= {"tasks": str(tasks), "policy": policy, "out": str(out)}
    settings |= {"group_size": GROUP_SIZE, "concurrency": CONCURRENCY}
    settings |= {"cluster": {"address": "local"}} if on_ray else {}
    (config := out.with_suffix(".toml")).write_text(tomli_w.dumps(settings))
    began, samples = time.monotonic(), []
    with (log := out.with_suffix(".log")).open("w") as output:
        process = psutil.Popen([*ENVFARM, "run", config], stdout=output, stderr=output)
        for wanted in (1, groups * GROUP_SIZE - CONCURRENCY):
            while (count := _recorded(out)) < wanted and process.poll() is None:
                time.sleep(_POLL_SECONDS)
            if process.poll() is None:
                samples.append(Sample(time.monotonic(), count, cpu_seconds(process)))
        status = process.wait()
    whole, rows = time.monotonic() - began, [] if status else list(read_episodes(out))
    if status or any(row.status is Status.ERROR for row in rows):
        sys.exit(f"the run failed, or had errors:\n{log.read_text()}")
    first, last = samples
    episodes = last.episodes - first.episodes
    rate = episodes / (last.seconds - first.seconds)
    cpu = {kind: 1000 * (last.cpu[kind] - first.cpu[kind]) / episodes for kind in sorted(last.cpu)}
    rewards = [row.reward for row in sorted(rows, key=lambda row: row.id)]
    return Result(rate, whole - len(rows) / rate, whole, cpu, rewards)


def _recorded(out: Path) -> int:
    try:
        return (out / EPISODES).read_bytes().count(b"\n")
    except FileNotFoundError:
        return 0


def compare(case: str, policy: str, groups: int, repeats: int, scratch: Path) -> bool:
    sides: dict[bool, list[Result]] = {False: [], True: []}
    for repeat in range(repeats):
        # Each side goes first in turn, so that a drift in the machine's speed favours neither.
        for on_ray in (False, True)[:: -1 if repeat % 2 else 1]:
            result = run(scratch / f"{case}-{repeat}-{on_ray}", policy, groups, on_ray)
            sides[on_ray].append(result)
            parts = ", ".join(f"{kind} {ms:.1f}" for kind, ms in result.cpu_ms.items())
            print(
                f"     {case}, {'on Ray' if on_ray else 'alone '}: {result.rate:.2f} episodes a"
                f" second, {result.fixed_seconds:.1f} s fixed; CPU ms an episode: {parts}",
                flush=True,
            )
    return judge(case, sides[False], sides[True])


def judge(case: str, alone: Sequence[Result], on_ray: Sequence[Result]) -> bool:
    pairs = list(zip(alone, on_ray, strict=True))
    ratios = [ours.rate / base.rate for base, ours in pairs]
    cpu = fmean(sum(ours.cpu_ms.values()) / sum(base.cpu_ms.values()) for base, ours in pairs)
    fixed = fmean(ours.fixed_seconds - base.fixed_seconds for base, ours in pairs)
    whole = fmean(base.whole_seconds / ours.whole_seconds for base, ours in pairs)
    successes = [fmean(r or 0 for each in side for r in each.rewards) for side in (alone, on_ray)]
    print(
        f"     {case}: {cpu:.2f} times the CPU an episode; mean reward {successes[1]:.2f} against"
        f" {successes[0]:.2f}\n     {case}: starting and ending take {fixed:.1f} s more, so whole"
        f" runs of {len(alone[0].rewards)} episodes have {whole:.2f} times the speed"
    )
    claim = f"{case}: {fmean(ratios):.2f} times the episodes a second"
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return verdict(f"{claim} ({spread}), target {LEAST_RATIO}", fmean(ratios) >= LEAST_RATIO)


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster")
    parser.add_argument("case", nargs="?", choices=CASES, help="by default, both")
    parser.add_argument("--groups", type=int, default=GROUPS, help=f"of {GROUP_SIZE} episodes")
    parser.add_argument("--repeats", type=int, default=2, choices=range(1, 100), metavar="N")
    options = parser.parse_args()
    if not LEAST_GROUPS <= options.groups <= MOST_GROUPS:
        parser.error(f"--groups: should be from {LEAST_GROUPS} to {MOST_GROUPS}")
    with tempfile.TemporaryDirectory() as folder:
        _warm_up(scratch := Path(folder))
        if [name for _, name in socket.if_nameindex()] != ["lo"]:
            itself = [sys.executable, "-m", "benchmarks.cluster", *sys.argv[1:]]
            return not subprocess.run([*SEALED, *itself]).returncode
        met = []
        for case in [options.case] if options.case else CASES:
            policy = f"hf:{_demo_model()}" if case == "hf" else case
            met.append(compare(case, policy, options.groups, options.repeats, scratch))
        return all(met)


def _warm_up(scratch: Path) -> None:
    """Without Ray. The image needs the network, and neither side should pay for the snapshots."""
    tasks = write_tasks(scratch / "one.jsonl", 1)
    command = [*ENVFARM, "run", f"--tasks={tasks}", "--policy=oracle", f"--out={scratch / 'warm'}"]
    if (warm := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(warm.stderr)


def _demo_model() -> str:
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.check_output([*ENVFARM, "midtrain"], env=offline, text=True).strip()


if __name__ == "__main__":
    sys.exit(not main())
