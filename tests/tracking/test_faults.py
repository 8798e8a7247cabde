"""Trackers that are missing, hung or broken. A module on the path stands in for `wandb`."""

import os
from pathlib import Path

import psutil
import pytest

from envfarm.tracking import trackers
from resume import toy
from support import write_files
from tracking.runs import run

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("here")]

WANDB = """
import os, time
from unittest.mock import Mock

print("noise")
Error = LookupError
Settings = login = Api = setup = init = Mock()
init().step = 0
init().url = "URL"
"""


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    paths = [str(tmp_path / "modules"), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    monkeypatch.setenv("WANDB_API_KEY", "secret")
    return lambda code: write_files(tmp_path, {"modules/wandb.py": WANDB + code})


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import absent", "install envfarm with its `wandb` extra"),
        ("login = Mock(return_value=False)", "set WANDB_API_KEY"),
        ("login = Mock(side_effect=Error('secret is odd'))", "cannot log in: [the key] is odd"),
    ],
)
def test_a_tracker_that_cannot_start_is_bad_input(wandb, capsys, code, message):
    wandb(code)
    assert run("wandb") == 2
    [line] = capsys.readouterr().err.splitlines()[-1:]
    assert line.startswith("error: tracking.wandb: ") and message in line
    assert not Path("out").exists() and not Path("ran").exists()


@pytest.mark.parametrize(
    ("code", "cause", "limit"),
    [
        ("time.sleep(600)", "no answer in 0.2 seconds", "_LOGIN_SECONDS"),
        ("init().finish = lambda **_: time.sleep(600)", "not done 0.2 s", "_CLOSING_SECONDS"),
        ("init = Mock(side_effect=Error('no such team'))", "no such team", None),
        ("init().log = Mock(side_effect=OSError('disk full'))", "disk full", None),
        ("init().log = lambda *_, **__: os._exit(9)", "ended with status 9", None),
    ],
)
def test_a_broken_tracker_costs_one_warning(wandb, capsys, monkeypatch, code, cause, limit):
    wandb(code)
    monkeypatch.setattr(trackers, "_HASTY_SECONDS", 0.2)
    if limit:
        monkeypatch.setattr(trackers, limit, 0.2)
    children = psutil.Process().children()
    assert run("wandb") == 0
    printed = capsys.readouterr()
    [warning] = (line for line in printed.err.splitlines() if "tracking.wandb" in line)
    assert cause in warning and "noise" not in printed.out + printed.err
    assert toy.state()["status"] == "finished" and psutil.Process().children() == children


def test_a_run_that_fails_before_its_first_episode_opens_nothing(wandb):
    wandb("init = lambda **_: open('opened', 'w')")
    Path("model/model.bin").unlink()
    with pytest.raises(FileNotFoundError):
        run("wandb")
    assert not Path("out").exists() and not Path("opened").exists()
