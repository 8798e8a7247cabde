"""`cluster.address=local` keeps to this machine, and leaves nothing on it."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from cluster.watched import WatchedRun
from leaks import is_alive
from support import add_task_folder, envfarm, read_rows, wait_for, write_files

SCRIPT = """
import os, sys
import envfarm
from beside import WORD

class Says(envfarm.Grader):
    async def grade(self, attempt):
        return envfarm.Score(value=float(os.getpid() != CONTROLLER), reason=WORD)

# Importing Ray sets that one.
CONTROLLER, environment = os.getpid(), os.environ | {"RAY_CLIENT_MODE": "0"}
task = envfarm.Task(name="a", instruction="Wait.", graders=[Says()])
for out in ("first", "second"):
    envfarm.run({"tasks": [task], "policy": "noop", "cluster": {"address": sys.argv[1]}}, out=out)
assert dict(os.environ) == environment, dict(os.environ).items() ^ environment.items()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process(tmp_path, number):
    run = WatchedRun(tmp_path, "local").start()
    run.until_full("local")
    started = psutil.Process(run.process.pid).children(recursive=True)
    [raylet] = (process for process in started if process.name() == "raylet")
    folder = next(a for a in raylet.cmdline() if a.startswith("--temp_dir=")).partition("=")[2]
    # As a terminal sends it.
    os.killpg(run.process.pid, number)
    if number == signal.SIGKILL:
        run.process.wait()
        wait_for(lambda: not any(map(is_alive, started)))
    else:
        run.ends_with(128 + number)
    assert not list(filter(is_alive, started))
    assert not os.path.exists(folder)


@pytest.mark.parametrize("newest", ["gcs_server", "ray::"])
def test_ctrl_c_while_it_starts_leaves_no_process(tmp_path, newest):
    before = set(psutil.pids())

    def started(named=""):
        return [p for p in psutil.process_iter() if p.pid not in before and is_alive(p, named)]

    run = WatchedRun(tmp_path, "local").start()
    wait_for(lambda: started(newest))
    os.killpg(run.process.pid, signal.SIGINT)
    run.ends_with(130)
    assert not started()


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_no_process_names_an_address_but_loopback(tmp_path):
    trace = tmp_path / "trace"
    calls = "--trace=connect,bind,sendto,sendmmsg"
    run = WatchedRun(tmp_path, "local", 1)
    run.let_go("local")
    run.start(wrapper=["strace", "-f", "--seccomp-bpf", "-qq", calls, "-o", trace]).finish()
    named = r'(\w+)\(.*sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"'
    found = set(re.findall(named, trace.read_text()))
    assert len(found) > 5
    assert not {each for each in found if each[2] not in ("127.0.0.1", "::ffff:127.0.0.1", "::1")}
    assert "53" not in {port for _, port, _ in found}


@pytest.mark.parametrize("is_private", [True, False])
def test_a_script_with_its_own_grader_runs_twice(cluster, tmp_path, is_private):
    address = "local" if is_private else cluster.start().cluster.address
    write_files(tmp_path, {"script.py": SCRIPT, "beside.py": "WORD = 'hello'"})
    subprocess.run([sys.executable, "script.py", address], cwd=tmp_path, check=True)
    for out in ("first", "second"):
        assert [row["reward"] for row in read_rows(tmp_path / out / "episodes.jsonl")] == [1]


@pytest.mark.timeout(120)
def test_python_has_a_space_in_its_path(tmp_path):
    (venv := tmp_path / "my venv").symlink_to(sys.prefix)
    flags = ["--tasks", add_task_folder(tmp_path / "add"), "--policy", "oracle", "--group-size", 1]
    flags += ["--out", "run", "--set=cluster.address=local"]
    result = envfarm("run", *flags, cwd=tmp_path, program=[venv / "bin/python", "-m", "envfarm"])
    assert result.returncode == 0, result.stderr
    assert [row["reward"] for row in read_rows(tmp_path / "run/episodes.jsonl")] == [1]


def test_the_run_directory_is_that_of_one_host(tmp_path):
    flags = ["--tasks", add_task_folder(tmp_path / "add"), "--policy", "oracle", "--group-size", 2]
    for out, *settings in (["alone"], ["spread", "--set=cluster.address=local"]):
        result = envfarm("run", *flags, "--out", tmp_path / out, *settings)
        assert result.returncode == 0, result.stderr
    alone, spread = _contents(tmp_path / "alone"), _contents(tmp_path / "spread")
    for contents in (alone, spread):
        del contents["timeline.jsonl"]
        contents["run.json"] = contents["run.json"].keys()
    assert sum(name.endswith(".diff") and "a + b" in alone[name] for name in alone) == 2
    assert spread == alone


def _contents(run):
    def without_times(fields):
        return {key: value for key, value in fields.items() if key != "seconds"}

    def read(file):
        if file.suffix == ".jsonl":
            return [without_times(row) for row in read_rows(file)]
        text = file.read_text()
        return json.loads(text, object_hook=without_times) if file.suffix == ".json" else text

    return {str(file.relative_to(run)): read(file) for file in run.rglob("*") if file.is_file()}
