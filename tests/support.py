"""Helpers that several test modules share."""

import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest

from envfarm import Attempt, Farm, FarmError, Task
from envfarm.config import RunConfig
from envfarm.controller.group import GroupRequest, GroupRunner
from envfarm.episode import Episode, Status
from envfarm.grading.loading import graders_of
from envfarm.policy.models import Models
from envfarm.policy.protocol import Call
from envfarm.policy.scripted import NoopPolicy, Playback

ROOT = Path(__file__).parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "envfarm-tests"
"""For the outside programs and packages that tests install once."""
ENVFARM = [sys.executable, "-m", "envfarm"]

BUGGY = "def add(a, b):\n    return a - b\n"
FIXED = "def add(a, b):\n    return a + b\n"
ADD_TEST = "from calc import add\n\ndef test_add():\n    assert add(2, 3) == 5\n"
ADD_CASES = {"type": "cases", "function": "calc:add", "cases": [{"args": [2, 3], "expect": 5}]}
ADD_TOML = """[[graders]]
type = "cases"
function = "calc:add"
cases = [{ args = [2, 3], expect = 5 }]
"""


def add_task(*graders, **fields):
    defaults = {
        "name": "add",
        "instruction": "Fix add.",
        "workspace": {"calc.py": BUGGY},
        "solution": {"calc.py": FIXED},
        "tests": {"test_calc.py": ADD_TEST},
        "graders": list(graders or [ADD_CASES]),
    }
    return Task(**defaults | fields)


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def add_task_folder(folder, settings=ADD_TOML):
    files = {"task.toml": settings, "instruction.md": "Fix add.\n"}
    return write_files(folder, files | {"workspace/calc.py": BUGGY, "solution/calc.py": FIXED})


def write(path, content):
    return Call("write_file", {"path": path, "content": content})


def shell(command, **args):
    return Call("shell", {"command": command, **args})


class Plays(NoopPolicy):
    """Plays one call a turn. With several lists of calls, episodes take them in turn."""

    def __init__(self, *scripts):
        self.scripts = scripts
        self.conversations = 0

    def converse(self, prompt):
        calls = self.scripts[self.conversations % len(self.scripts)]
        self.conversations += 1
        return Playback([call] for call in calls)


@asynccontextmanager
async def farm_on(backend, pytestconfig):
    """Skips the test if Firecracker cannot run here, unless `--backend` asks for it."""
    async with AsyncExitStack() as stack:
        try:
            farm = await stack.enter_async_context(Farm(backend))
        except FarmError as error:
            if backend != "firecracker" or backend in (pytestconfig.getoption("backend") or ()):
                raise
            pytest.skip(f"{error}; it runs nested in test_firecracker.py")
        await farm.snapshot("python")
        yield farm


async def run_group(farm, task, policy, size=1, **settings):
    config = RunConfig.model_validate({"tasks": "-", "policy": "-", **settings})
    request = GroupRequest(id="group", task=task, size=size)
    async with Models(config.models) as models:
        return await GroupRunner(farm, policy, config, models).run_group(request)


async def run_episode(farm, task, *calls, **settings):
    return (await run_group(farm, task, Plays(calls), **settings)).episodes[0]


async def score(farm, grader, submission, **fields):
    task = add_task(grader, **fields)
    episode = Episode(id="e", task=task.name, status=Status.FINISHED, submission=submission)
    return await graders_of(task)[0].grade(Attempt(task, episode, farm))


def plugin(name, **keys):
    return {"type": f"plugins_for_tests:{name}", **keys}


def envfarm(*arguments, cwd=None, program=ENVFARM, **environment):
    argv = [*program, *map(str, arguments)]
    env = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run(argv, cwd=cwd, env=env, capture_output=True, text=True, check=False)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


async def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.02)
    return value
