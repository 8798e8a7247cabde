"""Whether the demo's gain is real: `python -m benchmarks.learning [RUN OPTION]...`.

Each seed mid-trains its own model, and is run with true rewards and with both controls.
"""

import sys
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks import controls
from benchmarks.measure import ENVFARM, measure, show, success, verdict
from envfarm.plugins import load_reference
from envfarm.runs.rows import Phase
from envfarm.runs.summary import Estimate

# None of the seeds that the demo's settings were tuned on.
SEEDS = (11, 12, 13)
STEPS = 40
LEAST_GAIN = 0.35
# Shuffled rewards make the weights wander, so one run can drift either way. The mean should not.
MOST_SHUFFLED_GAIN = 0.1
RUN = (*ENVFARM, "run", *sys.argv[1:])


def train(out: Path, seed: int, trainer: str) -> list[Estimate]:
    settings = (f"seed={seed}", f"midtrain.seed={seed}", f"train.trainer={trainer}")
    measure([*RUN, "--steps", STEPS, "--out", out, *(f"--set={s}" for s in settings)])
    return success(out)


def with_wrong_file(out: Path, checkpoint: Path) -> Estimate:
    policy = f"{controls.__file__}:WrongFile:{checkpoint}"
    settings = ("limits.turns=4", "sampling.turn_tokens=24", "sampling.threads=1")
    command = [*RUN, "--tasks", f"{controls.BUGFIX}:heldout", "--policy", policy]
    measure([*command, "--out", out, *(f"--set={setting}" for setting in settings)])
    return success(out, Phase.EVAL)[0]


def learns_by_reading(scratch: Path, seed: int) -> bool:
    before, after = train(scratch / "true", seed, "grpo")
    gain = after.value - before.value
    misled = with_wrong_file(scratch / "misled", max((scratch / "true/checkpoints").iterdir()))
    chance = load_reference(f"{controls.BUGFIX}:blind_success")()
    verdicts = [
        verdict(f"seed {seed}: {show(before)} -> {show(after)}, {gain:+.2f}", gain >= LEAST_GAIN),
        verdict(f"seed {seed}, wrong file: {show(misled)}, chance {chance}", misled.low <= chance),
    ]
    return all(verdicts)


def shuffled_gain(scratch: Path, seed: int) -> float:
    before, after = train(scratch / "shuffled", seed, f"{controls.__file__}:ShuffledRewards")
    print(f"     seed {seed}, shuffled rewards: {show(before)} -> {show(after)}", flush=True)
    return after.value - before.value


def main() -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        verdicts = [learns_by_reading(Path(scratch, str(seed)), seed) for seed in SEEDS]
        drift = fmean(shuffled_gain(Path(scratch, str(seed)), seed) for seed in SEEDS)
    flat = verdict(f"shuffled rewards, mean gain {drift:+.2f}", drift < MOST_SHUFFLED_GAIN)
    return flat and all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
