"""`cluster.address=local` keeps to this machine, and leaves nothing on it."""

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
from support import read_rows, wait_for, write_files

SCRIPT = """
import os
import envfarm
from beside import WORD

class Says(envfarm.Grader):
    async def grade(self, attempt):
        return envfarm.Score(value=float(os.getpid() != CONTROLLER), reason=WORD)

CONTROLLER, environment = os.getpid(), dict(os.environ)
task = envfarm.Task(name="a", instruction="Wait.", graders=[Says()])
for out in ("first", "second"):
    envfarm.run({"tasks": [task], "policy": "noop", "cluster": {"address": "local"}}, out=out)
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


def test_a_script_with_its_own_grader_runs_twice(tmp_path):
    write_files(tmp_path, {"script.py": SCRIPT, "beside.py": "WORD = 'hello'"})
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    for out in ("first", "second"):
        assert [row["reward"] for row in read_rows(tmp_path / out / "episodes.jsonl")] == [1]
