"""Fixed costs, each against a baseline in the same run: `python -m benchmarks.overheads`."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks.measure import ENVFARM, Measurement, measure, verdict

TASK = {
    "instruction": "Fix two.",
    "workspace": {"calc.py": "def two():\n    return 1\n"},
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


def costs(scratch: Path, count: int) -> dict[str, Measurement]:
    tasks, out = scratch / f"{count}.jsonl", scratch / str(count)
    tasks.write_text("\n".join(json.dumps(TASK | {"name": str(n)}) for n in range(count)))
    commands: dict[str, list[object]] = {
        "run": ["--tasks", tasks, "--policy", "noop", "--group-size", 2, "--out", out],
        "regrade": [out],
        "task audit": [tasks, "--only", "exit-zero"],
    }
    return {verb: measure([*ENVFARM, *verb.split(), *rest]) for verb, rest in commands.items()}


def cost_grows_no_faster_than_the_job(scratch: Path) -> bool:
    usual, tenfold = costs(scratch, USUAL_TASKS), costs(scratch, 10 * USUAL_TASKS)
    met = []
    for verb, cost in tenfold.items():
        slower, larger = cost.seconds / usual[verb].seconds, cost.peak_mib / usual[verb].peak_mib
        claim = f"{verb}, ten times the tasks: {slower:.1f}x the time, {larger:.1f}x the memory"
        met.append(verdict(claim, slower <= 11 and larger <= 11))
    return all(met)


def main() -> bool:
    quick = help_is_quick()
    with tempfile.TemporaryDirectory() as scratch:
        return cost_grows_no_faster_than_the_job(Path(scratch)) and quick


if __name__ == "__main__":
    sys.exit(not main())
