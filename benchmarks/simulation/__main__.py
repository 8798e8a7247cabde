"""A burst to 100,000 VMs, in virtual time: `python -m benchmarks.simulation [KEY=VALUE]...`.

It runs the full size and, as its baseline, a tenth of it. With `--once` it runs only the size
given, and checks no target. The keys are those of `scenario.py`.
"""

import argparse
import sys
from statistics import fmean

from benchmarks.measure import verdict
from benchmarks.simulation.processes import alone, side_by_side
from benchmarks.simulation.run import Result
from benchmarks.simulation.scenario import Scenario

MOST_GROWTH = 1.25
LEAST_USED = 0.9


def show(scenario: Scenario, result: Result) -> None:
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


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--once", action="store_true")
    options = parser.parse_args()
    scenario = Scenario.model_validate(dict(each.partition("=")[::2] for each in options.settings))
    if options.once:
        show(scenario, result := alone(scenario))
        return _is_sound(scenario, result)
    tenth = scenario.model_copy(update={"hosts": max(scenario.hosts // 10, 1)})
    baselines, large = side_by_side(tenth, scenario)
    seconds = [each.cpu_seconds for each in baselines]
    small = baselines[0].model_copy(update={"cpu_seconds": fmean(seconds)})
    show(tenth, small)
    print(f"       CPU is the mean of {len(seconds)}: {min(seconds):.1f} to {max(seconds):.1f} s")
    show(scenario, large)
    used = large.utilisation_with_work
    work = large.episodes / small.episodes
    cpu = large.cpu_seconds / small.cpu_seconds / work
    memory = large.memory_mib / small.memory_mib / work
    verdicts = [
        _is_sound(scenario, *baselines, large),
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
