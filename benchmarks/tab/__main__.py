"""Does feedback from simulated users teach a model when to suggest an edit, and when not to?"""

import argparse
import asyncio
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import verdict
from benchmarks.tab.loop import Outcome, improve, midtrain

_HELD_OUT_CASES = 640


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each has its own model")
    parser.add_argument("--updates", type=int, default=5)
    arguments, holds = parser.parse_args(), []
    for seed in arguments.seeds:
        with TemporaryDirectory() as scratch:
            midtrain(model := Path(scratch, "model"), f"midtrain.seed={seed}")
            sizes = arguments.updates, _HELD_OUT_CASES
            taught, control = (
                asyncio.run(improve(model, Path(scratch, name), (seed, name == "control"), *sizes))
                for name in ("taught", "control")
            )
        holds += _report(seed, taught, control)
    return 0 if all(holds) else 1


def _report(seed: int, taught: Outcome, control: Outcome) -> list[bool]:
    before, after = taught.before, taught.after
    rows = {"before": before, "simulated feedback": after, "shuffled feedback": control.after}
    print(f"{f'seed {seed}, held out':20}", *(f"{name:>18}" for name in before))
    for title, row in rows.items():
        print(f"{title:20}", *(f"{share:18.2f}" for share in row.values()))
    for title, outcome in (("simulated", taught), ("shuffled", control)):
        print(f"the gate, {title}:", ", ".join(f"{n} {fate}" for fate, n in outcome.fates.items()))
    gain = after["accepted"] - max(before["accepted"], control.after["accepted"])
    return [
        verdict("acceptance is 0.15 above the start and the control", gain >= 0.15),
        verdict("it is silent on 0.8 of ambiguous contexts", after["silent, ambiguous"] >= 0.8),
        verdict("it is silent on at most 0.1 of clear ones", after["silent, clear"] <= 0.1),
    ]


if __name__ == "__main__":
    sys.exit(main())
