"""The real libraries, which need the `tensorboard` and `wandb` extras."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.sealing import SEALED
from resume import toy
from support import ROOT
from tracking.runs import recorded_rewards, run, run_until_step_4

pytestmark = pytest.mark.slow


@pytest.fixture
def scalars(here):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def read(tag):
        events = reader.EventAccumulator("out/tensorboard", purge_orphaned_data=False).Reload()
        return [(e.step, pytest.approx(e.value, abs=1e-6)) for e in events.Scalars(tag)]

    return read


def rewards(scalars):
    return {phase: scalars(f"{phase}/reward_mean") for phase in ("train", "heldout")}


def test_tensorboard_has_each_step_once_across_resumes(scalars):
    run_until_step_4("tensorboard")
    assert [step for step, _ in scalars("train/mismatch_kl")] == [1, 2, 3]
    # As a kill in the middle of a write leaves it.
    [log] = Path("out/tensorboard").iterdir()
    log.write_bytes(log.read_bytes()[:-20])
    for arguments in ([], ["--steps", 7], ["--steps", 7]):
        assert run("tensorboard", *arguments) == 0
        assert rewards(scalars) == recorded_rewards()
    assert [step for step, _ in scalars("heldout/pass_at_1")] == [0, 3, 5, 6, 7]


def test_tensorboard_gets_an_evaluation_that_had_finished(scalars):
    assert toy.run("eval.toml") == 0
    assert run("tensorboard", config="eval.toml") == 0
    passes = sum(row["reward"] for row in toy.whole_rows("episodes.jsonl"))
    assert scalars("eval/pass_at_1") == [(0, passes / 15)]


@pytest.mark.skipif(not find_spec("wandb"), reason="needs the `wandb` extra")
def test_wandb_in_a_namespace_that_has_only_loopback():
    tests = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "tests/tracking/sealed.py"]
    assert subprocess.run([*SEALED, *tests], cwd=ROOT).returncode == 0
