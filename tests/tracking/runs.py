"""Toy runs with trackers, and what a tracker should have of them."""

from pathlib import Path
from statistics import fmean

from resume import toy


def run(tracker, *arguments, config="run.toml"):
    return toy.run(config, "--resume", "--set", f"tracking.{tracker}=true", *arguments)


def run_until_step_4(tracker):
    """It fails there, and so a resume takes step 3 again."""
    Path("broken").write_text("train-00004-*")
    assert run(tracker) == 1
    Path("broken").unlink()


def recorded_rewards():
    """The mean reward at each step of training and of the held-out tasks."""
    rows = [row for row in toy.whole_rows("episodes.jsonl") if row["phase"] == "heldout"]
    steps = sorted({row["step"] for row in rows})
    return {
        "train": [(row["step"], row["reward_mean"]) for row in toy.whole_rows("metrics.jsonl")],
        "heldout": [(s, fmean(row["reward"] for row in rows if row["step"] == s)) for s in steps],
    }
