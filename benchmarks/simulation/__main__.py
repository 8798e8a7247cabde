"""A burst to 100,000 VMs, in virtual time: `python -m benchmarks.simulation [KEY=VALUE]...`.

It runs a tenth of the size and then the full size, each in its own process. With `--once` it runs
only the size given, and checks no target. The keys are those of `scenario.py`.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import psutil

from benchmarks.measure import verdict
from benchmarks.simulation.run import Result, simulate
from benchmarks.simulation.scenario import Scenario

GUARD_MIB = 6144
MOST_GROWTH = 1.25
LEAST_USED = 0.9


def measured(scenario: Scenario, out: Path) -> Result:
    """In a process that has done nothing else."""
    before = psutil.Process().memory_info().rss / 2**20
    result = simulate(scenario, out)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return result.model_copy(update={"memory_mib": peak - before})


def guarded(scenario: Scenario) -> Result:
    """From outside, as a process whose allocations fail under an rlimit can hang."""
    with (
        tempfile.TemporaryDirectory(prefix="envfarm-simulation-") as scratch,
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
    ):
        future = pool.submit(measured, scenario, Path(scratch, "run"))
        [child] = psutil.Process().children()
        while wait([future], timeout=0.5).not_done:
            if (mib := child.memory_info().rss >> 20) > GUARD_MIB:
                child.kill()
                sys.exit(f"stopped at {mib} MiB, over the guard of {GUARD_MIB}")
        return future.result()


def run(scenario: Scenario) -> Result:
    result = guarded(scenario)
    full = "never" if result.full_seconds is None else f"after {result.full_seconds:.0f} s"
    print(
        f"     {scenario.hosts} hosts, {result.episodes:,} episodes in {result.run_seconds:.0f} s:"
        f" {result.peak_vms:,} VMs at most, full {full}\n"
        f"       utilisation {result.utilisation_with_work:.1%} while there is work to start,"
        f" {result.utilisation:.1%} with the waits for new weights\n"
        f"       {result.hosts_lost} hosts lost, {result.groups_run_again} groups run again;"
        f" staleness {result.staleness_mean:.1f} on average and {result.staleness_max} at most\n"
        f"       controller: {result.cpu_seconds:.1f} s of CPU"
        f" ({1000 * result.cpu_seconds / result.episodes:.2f} ms an episode)"
        f" and {result.ray_seconds:.1f} s charged for Ray,"
        f" {result.memory_mib:.0f} MiB, longest stall {result.longest_stall_seconds:.1f} s",
        flush=True,
    )
    return result


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--once", action="store_true")
    options = parser.parse_args()
    scenario = Scenario.model_validate(dict(each.partition("=")[::2] for each in options.settings))
    if options.once:
        return _is_sound(scenario, run(scenario))
    small = run(scenario.model_copy(update={"hosts": max(scenario.hosts // 10, 1)}))
    large = run(scenario)
    used = large.utilisation_with_work
    work = large.episodes / small.episodes
    cpu = large.cpu_seconds / small.cpu_seconds / work
    memory = large.memory_mib / small.memory_mib / work
    verdicts = [
        _is_sound(scenario, small, large),
        verdict(f"a burst to {scenario.vms:,} VMs", large.full_seconds is not None),
        verdict(f"{used:.2f} in use while there is work, target {LEAST_USED}", used >= LEAST_USED),
        verdict(f"{cpu:.2f} times the CPU an episode, target {MOST_GROWTH}", cpu <= MOST_GROWTH),
        verdict(f"{memory:.2f} times the memory, target {MOST_GROWTH}", memory <= MOST_GROWTH),
    ]
    return all(verdicts)


def _is_sound(scenario: Scenario, *results: Result) -> bool:
    faults, stalest = sum(r.faults for r in results), max(r.staleness_max for r in results)
    verdicts = [
        verdict(f"{faults} episodes lost, doubled or in error", not faults),
        verdict(f"staleness within {scenario.max_staleness}", stalest <= scenario.max_staleness),
    ]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
