"""`envfarm run` from the outside, with real VMs."""

import json
import os
import pty
import signal
import subprocess
from contextlib import suppress

import pytest

from leaks import is_alive, vmms
from support import ENVFARM, FIXED, ROOT, add_task_folder, envfarm, read_rows, wait_for, write_files

pytestmark = [pytest.mark.vm, pytest.mark.usefixtures("farm")]


def script(folder, *calls):
    rows = [json.dumps({"tool": tool, "args": args}) for tool, args in calls]
    return f"script:{write_files(folder, {'calls.jsonl': chr(10).join(rows)})}/calls.jsonl"


def test_a_folder_of_tasks_is_evaluated_by_its_tags(tmp_path):
    options = ("--policy", "oracle", "--set", 'tags=["cli", "!bash"]', "--out", tmp_path)
    result = envfarm("run", "--tasks", "tasks", *options, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    rewards = {row["task"]: row["reward"] for row in read_rows(tmp_path / "episodes.jsonl")}
    assert rewards == {"csv-totals-cli": 1}


def test_the_run_directory_holds_what_happened(tmp_path):
    policy = script(
        tmp_path,
        ("shell", {"command": r"printf '\033[2J'; touch $'\xff'"}),
        ("write_file", {"path": "calc.py", "content": FIXED}),
    )
    tasks, out = add_task_folder(tmp_path / "my add"), tmp_path / "my run"
    result = envfarm(
        "run",
        "--tasks",
        tasks,
        "--policy",
        policy,
        "--group-size",
        2,
        "--out",
        out,
        OPENAI_API_KEY="sk-secret",
    )
    assert result.returncode == 0, result.stderr
    assert "pass@2" in result.stdout and "backend: QEMU microvm" in result.stderr
    assert "\x1b" not in result.stdout + result.stderr
    run = json.loads((out / "run.json").read_text())
    assert (run["format"], run["status"], run["config"]["limits"]["turns"]) == (1, "finished", 50)
    rows = read_rows(out / "episodes.jsonl")
    assert [(r["task"], r["status"], r["reward"]) for r in rows] == [("my add", "finished", 1)] * 2
    transcript = json.loads((out / "transcripts" / f"{rows[1]['id']}.json").read_text())
    calls = [(c["tool"], c["output"]) for turn in transcript["turns"] for c in turn["tool_calls"]]
    assert calls == [
        ("shell", "\x1b[2J"),
        ("write_file", "Wrote calc.py."),
        ("submit", "Submitted."),
    ]
    assert "+    return a + b" in (out / "submissions" / f"{rows[1]['id']}.diff").read_text()
    assert not any(b"sk-secret" in path.read_bytes() for path in out.rglob("*.*"))


def test_errors_past_the_budget_fail_the_run_and_are_never_zeros(tmp_path):
    grader = f'[[graders]]\ntype = "{ROOT}/tests/plugins_for_tests.py:Faulty"\nfault = "raise"'
    command = ["run", "--tasks", add_task_folder(tmp_path / "add", grader), "--policy", "noop"]
    result = envfarm(*command, "--out", tmp_path / "strict")
    assert result.returncode == 1
    assert "over errors.budget" in result.stderr and "Traceback" not in result.stderr
    [row] = read_rows(tmp_path / "strict/episodes.jsonl")
    assert (row["status"], row["reward"], row["retries"]) == ("error", None, 2)
    assert envfarm(*command, "--out", tmp_path / "lax", "--set", "errors.budget=1").returncode == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_an_interrupt_leaves_no_vm_and_a_readable_run(tmp_path, number):
    add_task_folder(tmp_path / "tasks/quick")
    for name in ("slow-1", "slow-2"):
        write_files(add_task_folder(tmp_path / "tasks" / name), {"workspace/slow": ""})
    policy = script(tmp_path, ("shell", {"command": "[ ! -e slow ] || sleep 100"}))
    out = tmp_path / "run"
    argv = [*ENVFARM, "run", "--tasks", tmp_path / "tasks", "--policy", policy, "--out", out]
    with subprocess.Popen(
        argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    ) as run:
        try:
            wait_for(
                lambda: (out / "episodes.jsonl").exists() and (out / "episodes.jsonl").read_text()
            )
            started = vmms(run.pid)
        finally:
            os.killpg(run.pid, number)
        output = run.communicate()[0]
    assert run.returncode == 128 + number and "Traceback" not in output
    assert len(started) == 2 and not any(map(is_alive, started))
    assert json.loads((out / "run.json").read_text())["status"] == "interrupted"
    [row] = read_rows(out / "episodes.jsonl")
    assert json.loads((out / "transcripts" / f"{row['id']}.json").read_text())["task"] == "quick"
    assert "1 finished" in output


def test_a_terminal_gets_live_progress(tmp_path):
    near, far = pty.openpty()
    argv = [*ENVFARM, "run", "--tasks", add_task_folder(tmp_path / "add"), "--policy", "oracle"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(argv, cwd=tmp_path, stdout=far, stderr=far, env=environment) as run:
        os.close(far)
        screen = b""
        with open(near, "rb", 0) as terminal, suppress(OSError):
            while chunk := terminal.read(4096):
                screen += chunk
    assert run.returncode == 0 and b"0/1" in screen and b"\x1b[2K" in screen
    assert len(list(tmp_path.glob("runs/*/run.json"))) == 1


def test_doctor_runs_a_command_in_a_vm():
    result = envfarm("doctor")
    assert result.returncode == 0 and "a clone ran Linux" in result.stdout
