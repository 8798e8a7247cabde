"""Fixed costs, each against a baseline in the same run: `python -m benchmarks.overheads`."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks.measure import ENVFARM, measure, verdict

TASK = {
    "instruction": "Nothing needs doing.",
    "workspace": {"calc.py": "def two():\n    return 2\n"},
    "graders": [{"type": "cases", "function": "calc:two", "cases": [{"expect": 2}]}],
}
USUAL_TASKS = 14


def command_seconds(argv: Sequence[str]) -> float:
    started = time.perf_counter()
    subprocess.run(argv, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def help_is_quick() -> bool:
    ours = median(command_seconds([*ENVFARM, "--help"]) for _ in range(11))
    bare = median(command_seconds([sys.executable, "-c", "import typer"]) for _ in range(11))
    return verdict(f"--help: {ours:.2f} s, {ours / bare:.1f}x importing typer", ours < 0.5)


def cost_grows_no_faster_than_the_job(scratch: Path) -> bool:
    costs = []
    for count in (USUAL_TASKS, 10 * USUAL_TASKS):
        tasks = scratch / f"{count}.jsonl"
        tasks.write_text("\n".join(json.dumps(TASK | {"name": str(n)}) for n in range(count)))
        command = [*ENVFARM, "run", "--tasks", tasks, "--policy", "noop", "--group-size", 2]
        costs.append(measure([*command, "--out", scratch / str(count)]))
    slower, larger = costs[1].seconds / costs[0].seconds, costs[1].peak_mib / costs[0].peak_mib
    claim = f"ten times the tasks: {slower:.1f}x the time, {larger:.1f}x the memory"
    return verdict(claim, slower <= 11 and larger <= 11)


def main() -> bool:
    quick = help_is_quick()
    with tempfile.TemporaryDirectory() as scratch:
        return cost_grows_no_faster_than_the_job(Path(scratch)) and quick


if __name__ == "__main__":
    sys.exit(not main())
