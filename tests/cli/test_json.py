"""`--json`. The shapes are public, so these tests spell them out."""

import json
import signal
import subprocess
import sys

import pytest

from json_support import read_json_output
from resume import toy
from support import ENVFARM, ROOT, add_task_folder, envfarm, wait_for, write_files

TOY = [sys.executable, "-c", "import sys, resume.toy as t; sys.exit(t.run(*sys.argv[1:]))"]
NOISY = """
import atexit, os, sys
from envfarm.cli.output import reporting

with reporting(True) as fields:
    print("python")
    print("buffered", file=sys.__stdout__)
    os.system("echo child")
    atexit.register(print, "exit")
    fields["odd"] = [float("nan"), -float("inf"), "é\\x1b\\udcff"]
    {ending}
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT}/tests:{ROOT}/graders")
    toy.lay_out(tmp_path, toy.TRAINING)
    return lambda *arguments: envfarm(*arguments, "--json", program=TOY, cwd=tmp_path)


@pytest.mark.parametrize(
    ("ending", "error"),
    [("pass", None), ("sys.exit(143)", "interrupted"), ("{}[1]", "KeyError: 1")],
)
def test_stdout_holds_one_strict_value_whatever_else_is_printed(ending, error):
    result = envfarm(program=[sys.executable, "-c", NOISY.format(ending=ending)])
    odd = [None, None, "é\x1b\udcff"]
    assert json.loads(result.stdout) == {"format": 1, "error": error, "odd": odd}
    assert result.stdout.isascii()
    assert {"python", "buffered", "child", "exit"} <= set(result.stderr.split())


@pytest.mark.heavy
@pytest.mark.parametrize(
    "command",
    [
        "run missing.toml",
        "regrade missing",
        "doctor --backend missing",
        "task audit missing",
        "task validate missing",
        "task synth missing -o out",
        "midtrain missing.toml",
        "weights diff missing missing -o out",
        "weights apply missing missing -o out",
        "image build missing.toml",
    ],
)
def test_bad_input_is_reported_in_both_streams(tmp_path, command):
    result = envfarm(*command.split(), "--json", cwd=tmp_path)
    report = json.loads(result.stdout)
    assert (result.returncode, list(report)) == (2, ["format", "error"])
    assert "missing" in report["error"] and f"error: {report['error']}\n" in result.stderr


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("image list --json >&-", 2, "--json: stdout is closed, so the result would be lost"),
        ("clean --json >&-", 2, "--json: stdout is closed, so the result would be lost"),
        ("export run --format csv -o - >&-", 2, "-o: stdout is closed; name a file"),
        ("image list --json >/dev/full", 1, "--json: cannot write to stdout: No space left"),
    ],
)
def test_a_stdout_that_cannot_be_written_gets_one_message(tmp_path, command, status, message):
    shell = ["sh", "-c", f'"$@" {command}', "sh", *ENVFARM]
    result = envfarm(program=shell, cwd=tmp_path, ENVFARM_HOME=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (status, 1)
    assert result.stderr.startswith(f"error: {message}")


@pytest.mark.heavy
def test_a_run_that_fails_is_resumed_and_is_asked_again(run, tmp_path):
    write_files(tmp_path, {"broken": "train-00004-*"})
    failed = json.loads((result := run("run.toml")).stdout)
    assert (result.returncode, failed["status"], failed["training"]["steps"]) == (1, "failed", 3)
    assert "over errors.budget" in failed["error"]
    assert failed["errors"] == [{"cause": "down \udcff", "episodes": failed["episodes"]["error"]}]

    (tmp_path / "broken").unlink()
    report = read_json_output(result := run("run.toml", "--resume"))
    assert f"envfarm view {tmp_path}/out\n" in result.stderr
    assert read_json_output(run("run.toml", "--resume")) == report
    results, training = report.pop("results"), report.pop("training")
    count = len((tmp_path / "out/episodes.jsonl").read_text().splitlines())
    assert report.pop("seconds") >= 0
    assert report == {
        "run": str(tmp_path / "out"),
        "status": "finished",
        "episodes": {"finished": count, "truncated": 0, "error": 0},
        "errors": [],
        "episode_seconds": {},
        "policy_usage": None,
        "stop_reason": None,
        "resumes": 1,
    }
    assert list(training) == ["steps", "skipped_steps", "busy", "bottleneck"]
    assert [r["step"] for r in results] == [None, 0, 3, 5]
    mean = results[-1]["reward_mean"]
    [(k, rate)] = results[-1].pop("pass_at").items()
    assert k == "1" and rate["low"] <= rate["value"] == mean <= rate["high"]
    counts = {"episodes": 2, "groups": 2, "reward_mean": mean, "cut_short": False}
    assert results[-1] == {"phase": "heldout", "step": 5} | counts


@pytest.mark.vm
@pytest.mark.usefixtures("sandboxes")
def test_an_interrupted_run_reports_what_it_recorded(tmp_path):
    add_task_folder(tmp_path / "tasks/quick")
    write_files(add_task_folder(tmp_path / "tasks/slow"), {"workspace/slow": ""})
    call = {"tool": "shell", "args": {"command": "[ ! -e slow ] || sleep 100"}}
    write_files(tmp_path, {"calls": json.dumps(call)})
    flags = ["--tasks=tasks", "--policy=script:calls", "--backend=process", "--out=out", "--json"]
    rows = tmp_path / "out/episodes.jsonl"
    with subprocess.Popen([*ENVFARM, "run", *flags], cwd=tmp_path, stdout=subprocess.PIPE) as run:
        try:
            wait_for(lambda: rows.exists() and rows.read_text())
        finally:
            run.send_signal(signal.SIGTERM)
        report = json.load(run.stdout)
    assert (run.returncode, report["error"], report["status"]) == (143, *["interrupted"] * 2)
    assert report["episodes"]["finished"] == 1


@pytest.mark.vm
@pytest.mark.usefixtures("sandboxes")
def test_doctor():
    report = read_json_output(envfarm("doctor", "--backend", "process", "--json"))
    assert report["passed"] and report["checks"][-1]["verdict"] == "ok"
    assert list(report["checks"][-1]) == ["verdict", "subject", "detail"]
    report = read_json_output(envfarm("doctor", "--json", PATH="", ENVFARM_HOME="/dev/null"), 1)
    assert not report["passed"] and "fail" in {check["verdict"] for check in report["checks"]}


@pytest.mark.vm
@pytest.mark.usefixtures("sandboxes")
def test_validate(tmp_path):
    flags = ("--backend", "process", "--repeats", 1, "--json")
    report = read_json_output(envfarm("task", "validate", add_task_folder(tmp_path / "a"), *flags))
    [task] = report.pop("tasks")
    assert report == {"passed": True, "run": None} and task["solution"] == [1]


@pytest.mark.heavy
def test_weights(tmp_path):
    write_files(tmp_path, {"old": tensor(b"\0" * 400), "new": tensor(b"\1" + b"\0" * 399)})
    diff = envfarm("weights", "diff", "old", "new", "-o", "delta", "--json", cwd=tmp_path)
    apply = envfarm("weights", "apply", "old", "delta", "-o", "again", "--json", cwd=tmp_path)
    delta, again = (
        {"out": str(p := tmp_path / n), "bytes": p.stat().st_size} for n in ("delta", "again")
    )
    assert read_json_output(diff) == delta | {"new_bytes": again["bytes"]}
    assert read_json_output(apply) == again


def tensor(data):
    header = json.dumps({"w": {"dtype": "U8", "shape": [400], "data_offsets": [0, 400]}}).encode()
    return len(header).to_bytes(8, "little") + header + data
