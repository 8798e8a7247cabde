"""The real Inspect, in an environment of its own and a network namespace with only loopback."""

import hashlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from leaks import is_alive, scratch_folders, vmms
from support import CACHE, ROOT, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.usefixtures("sandboxes")]

PACKAGES = ["inspect-ai==0.3.298", "pytest>=8.4", "pytest-asyncio", "pytest-timeout"]
CHECKS = 50
SUITES = Path(__file__).parent / "in_inspect"
UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]
# It replaces itself with the program, which so gets the signals.
SEALED = [*UNSHARE, "sh", "-c", 'ip link set lo up && exec "$@"', "-"]

SLEEPER = """
from pathlib import Path
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def sleep():
    async def solve(state, generate):
        Path(f"started-{state.sample_id}").touch()
        await sandbox().exec(["sleep", "600"])
    return solve

@task
def sleeper():
    return Task([Sample("-") for _ in range(9)], solver=sleep(), sandbox="envfarm")
"""


@pytest.fixture(scope="session")
def programs():
    """Installs this checkout with its extra, so that Inspect finds it by its entry point."""
    prefix = CACHE / "inspect"
    stamp = f"{ROOT} {PACKAGES} {hashlib.sha256((ROOT / 'pyproject.toml').read_bytes()).digest()}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "inspect.lock"):
        if not (finished := prefix / "finished").exists() or finished.read_text() != stamp:
            subprocess.run([sys.executable, "-m", "venv", prefix], check=True)
            pip = [prefix / "bin/python", "-I", "-m", "pip", "install", "-q", "--no-compile"]
            subprocess.run([*pip, "-e", f"{ROOT}[inspect]", *PACKAGES], check=True)
            finished.write_text(stamp)
    return prefix / "bin"


@pytest.fixture
def start(programs, tmp_path):
    def start(program, *arguments, **options):
        kept = ("PATH", "HOME", "ENVFARM_HOME", "XDG_CACHE_HOME")
        env = {name: os.environ[name] for name in kept if name in os.environ}
        env |= {"XDG_DATA_HOME": str(tmp_path / "data"), "INSPECT_DISPLAY": "plain"}
        argv = [*SEALED, programs / program, *arguments]
        return subprocess.Popen(argv, cwd=tmp_path, env=env, text=True, **options)

    return start


def output(process):
    with process:
        text = process.stdout.read()
    assert process.returncode == 0, text
    return text


def the_log(start, folder):
    [log] = folder.glob("logs/*.eval")
    return json.loads(output(start("inspect", "log", "dump", log, stdout=subprocess.PIPE)))


def run_suite(start, name, *options):
    argv = ["-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", SUITES / name]
    print(text := output(start("python", *argv, *options, stdout=subprocess.PIPE)))
    return text


@pytest.mark.parametrize(
    ("config", "exceptions"), [("qemu-user", 0), ("qemu-root", 3), ("process", 6)]
)
def test_inspects_conformance_suite(start, config, exceptions):
    report = run_suite(start, "conformance.py", "-k", f"[{config}]", "-rx")
    failed = re.findall(r"^XFAIL \S+::(\w+)", report, re.MULTILINE)
    assert len(failed) == exceptions and f"{CHECKS - exceptions} passed" in report
    assert all(f"`{name}`" in (ROOT / "docs/inspect.md").read_text() for name in failed)


def test_evaluations(start):
    run_suite(start, "evals.py")


def test_the_example(start, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    process = start("inspect", "eval", "examples/inspect/bugs.py", "-T", "scripted=true")
    assert process.wait() == 0 and not scratch_folders(process.pid)
    samples = the_log(start, tmp_path)["samples"]
    scores = {sample["id"]: sample["scores"]["answer_file"] for sample in samples}
    assert {name: (score["answer"], score["value"]) for name, score in scores.items()} == {
        **dict.fromkeys(("add", "total", "plus"), ("9", "C")),
        "times": ("9", "I"),
    }


@pytest.mark.parametrize("started", [0, 9], ids=["while-starting", "in-commands"])
def test_ctrl_c_leaves_nothing(start, tmp_path, started):
    (tmp_path / "sleeper.py").write_text(SLEEPER)
    argv = ["eval", "sleeper.py", "--model", "mockllm/model"]
    with start("inspect", *argv, start_new_session=True) as process:
        try:
            wait_for(lambda: vmms(process.pid) and len([*tmp_path.glob("started-*")]) >= started)
            machines = vmms(process.pid)
            os.killpg(process.pid, signal.SIGINT)
            process.wait(60)
        finally:
            process.kill()
    assert not any(map(is_alive, machines)) and not scratch_folders(process.pid)
    log = the_log(start, tmp_path)
    assert log["status"] == "cancelled" and "FarmError" not in json.dumps(log)


def test_the_entry_point_loads_nothing_else_of_envfarm(start):
    script = """
import sys
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
before = set(sys.modules)
registry_find_sandboxenv("envfarm")
print(*sorted(set(sys.modules) - before))
"""
    loaded = output(start("python", "-c", script, stdout=subprocess.PIPE)).split()
    assert loaded == ["envfarm", "envfarm.adapters", "envfarm.adapters.inspect_provider"]
