"""Bad input gets one line and exit status 2. The cache stays empty, so no VM was booted."""

import subprocess
import sys

import pytest

from support import ADD_TOML, add_task_folder, envfarm, write_files

EVALUATE = ["run", "--tasks", "add", "--policy"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "typo.toml"], "typo.toml: group_sise: unknown key; did you mean 'group_size'?"),
        (["run", "missing.toml"], "missing.toml: no such file"),
        (["run", "--set", "train.step=3"], "train.step: unknown key; did you mean 'steps'?"),
        (["run", "--tasks", "missing", "--policy", "noop"], "missing: no such file"),
        (
            ["run", "--tasks", "typo", "--policy", "noop"],
            "typo/task.toml: graders[0].wieght: unknown",
        ),
        (["run", "--tasks", "add"], "policy: required"),
        (["run", "--polcy", "noop"], "--polcy"),
        (["run", "--steps", "many"], "--steps"),
        (["run", "--policy", "oracle"], "has no weights to train"),
        (["run", "--policy", "openai:x"], "cannot be trained: a chat API returns no token ids"),
        ([*EVALUATE, "openai:x", "--steps", "2"], "no token ids"),
        ([*EVALUATE, "orcale"], "unknown policy 'orcale'; did you mean 'oracle'?"),
        ([*EVALUATE, "\x1b[2J:x"], r"unknown policy '\x1b[2J'"),
        ([*EVALUATE, "script:missing.jsonl"], "missing.jsonl: no such file"),
        ([*EVALUATE, "script:bad.jsonl"], "bad.jsonl:3: arg: unknown key; did you mean 'args'?"),
        ([*EVALUATE, "hf:./missing"], "missing"),
        ([*EVALUATE, "noop", "--backend", "vmware"], "unknown backend 'vmware'"),
        ([*EVALUATE, "noop", "--group-size", "0"], "--group-size: group_size: should be greater"),
        ([*EVALUATE, "noop", "--out", "earlier"], "earlier: already holds a run"),
        ([*EVALUATE, "noop", "--out", "typo.toml"], "typo.toml: is not a folder"),
        (["midtrain", "--data", "missing.jsonl"], "missing.jsonl: no such file"),
        (["midtrain", "--out", "earlier"], "earlier: already exists"),
    ],
    ids=lambda value: " ".join(value[-2:]) if isinstance(value, list) else "",
)
@pytest.mark.heavy
def test_it_is_refused_and_nothing_is_touched(tmp_path, arguments, message):
    add_task_folder(tmp_path / "add")
    add_task_folder(tmp_path / "typo", ADD_TOML + "wieght = 2")
    files = {
        "typo.toml": 'tasks = "add"\npolicy = "noop"\ngroup_sise = 2',
        "bad.jsonl": '{"tool": "submit"}\n\n{"tool": "shell", "arg": {}}',
        "earlier/run.json": "{}",
    }
    write_files(tmp_path, files)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    result = envfarm(*arguments, cwd=tmp_path, ENVFARM_HOME=tmp_path / "home")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("error: ") and result.stderr.count("\n") == 1
    assert message in result.stderr
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_help_loads_nothing_heavy():
    argv = [sys.executable, "-X", "importtime", "-m", "envfarm", "--help"]
    result = subprocess.run(argv, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "midtrain" in result.stdout and "typer" in loaded
    assert not loaded & {"torch", "pydantic", "asyncio", "rich"}


def test_doctor_names_a_missing_program_and_its_package(tmp_path):
    result = envfarm("doctor", PATH=tmp_path, ENVFARM_HOME=tmp_path)
    assert result.returncode == 1
    assert "install qemu-system-x86" in result.stdout
