"""The demo from an empty cache: `python -m benchmarks.demo`."""

import os
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import GUARD_MIB, measure, show, success, verdict

QUICKSTART = Path(__file__).parents[1] / "scripts" / "quickstart"


def main() -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        cost = measure([QUICKSTART, "--out", out], os.environ | {"ENVFARM_HOME": f"{scratch}/home"})
        before, after = success(out)
    gain = after.value - before.value
    verdicts = [
        verdict(f"{cost.seconds:.0f} s, {cost.seconds / 480:.2f} of 8 minutes", cost.seconds < 480),
        verdict(f"longest silence {cost.longest_silence:.1f} s", cost.longest_silence < 15),
        verdict(f"peak memory {cost.peak_mib:.0f} MiB", cost.peak_mib < GUARD_MIB),
        verdict(f"held-out success {show(before)} -> {show(after)}, {gain:+.2f}", gain >= 0.2),
    ]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
