"""Whether GRPO teaches the tiny MoE what to put in its summary."""

import tomllib
from pathlib import Path
from statistics import fmean

from benchmarks.measure import ENVFARM, measure, show, success, verdict
from benchmarks.summary import controls, relay
from envfarm.runs.rows import Phase
from envfarm.runs.summary import Estimate

CONFIG = Path(relay.__file__).with_suffix(".toml")
# The settings were tuned on seed 0.
SEEDS = (1, 2, 3)
LEAST_GAIN = 0.3
MOST_CONTROL_GAIN = 0.1
CHANCE = 1 / len(relay.WORDS)


def run(scratch: Path, backend: str) -> bool:
    verdicts, drifts = [], []
    for seed in SEEDS:
        folder = scratch / str(seed)
        before, after = _train(folder / "true", backend, seed, "grpo")
        gain = after.value - before.value
        claim = f"seed {seed}: {show(before)} -> {show(after)}, {gain:+.2f}"
        verdicts.append(verdict(claim, gain >= LEAST_GAIN))
        lost = _with_lost_summaries(
            folder / "lost", backend, max(folder.glob("true/checkpoints/*"))
        )
        claim = f"seed {seed}, another's summary: {show(lost)}, chance {CHANCE}"
        verdicts.append(verdict(claim, lost.low <= CHANCE))
        control = f"{controls.__name__}:UntrainedSummaries"
        before, after = _train(folder / "untrained", backend, seed, control)
        print(f"     seed {seed}, summaries untrained: {show(before)} -> {show(after)}", flush=True)
        drifts.append(after.value - before.value)
    claim = f"summaries untrained, mean gain {fmean(drifts):+.2f}"
    return verdict(claim, fmean(drifts) < MOST_CONTROL_GAIN) and all(verdicts)


def _train(out: Path, backend: str, seed: int, trainer: str) -> list[Estimate]:
    settings = (f"seed={seed}", f"midtrain.seed={seed}", f"train.trainer={trainer}")
    command = [*ENVFARM, "run", CONFIG, "--backend", backend, "--out", out]
    measure([*command, *(f"--set={setting}" for setting in settings)])
    return success(out)


def _with_lost_summaries(out: Path, backend: str, checkpoint: Path) -> Estimate:
    config = tomllib.loads(CONFIG.read_text())
    settings = (
        f"--set={table}.{key}={value}"
        for table in ("limits", "harness", "sampling")
        for key, value in config[table].items()
    )
    policy = f"{controls.__name__}:LostSummaries:{checkpoint}"
    command = [*ENVFARM, "run", "--tasks", f"{relay.__file__}:heldout", "--policy", policy]
    measure([*command, "--backend", backend, "--out", out, *settings])
    return success(out, Phase.EVAL)[0]
