"""The real Harbor, on Python 3.12 from conda-forge. It is installed once, in a cache.

It runs in a network namespace that has only loopback, with its telemetry off.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

from benchmarks.sealing import NO_NETWORK
from envfarm.paths import home
from support import CACHE, ROOT, write_files

PREFIX = CACHE / "harbor"
ENV = "envfarm.adapters.harbor:EnvfarmEnvironment"
OFFLINE = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1"}

# These sizes save a boot: they are those of the snapshot that most other tests use.
SMALL = "memory_mb = 512\nstorage_mb = 2048\n"
MACHINE = f'[environment]\ndocker_image = "envfarm/python"\nworkdir = "/app"\n{SMALL}'
CHECK = "#!/bin/bash\n([ -e /app/done ] && echo 1 || echo 0) >/logs/verifier/reward.txt\n"


def install():
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "harbor.lock"):
        if not (finished := PREFIX / "finished").exists():
            if not shutil.which("micromamba"):
                pytest.skip("micromamba makes the Python 3.12")
            create = ["micromamba", "create", "-qy", "-p", PREFIX, "-c", "conda-forge"]
            subprocess.run([*create, "python=3.12", "pip"], check=True)
            tools = ["pytest", "pytest-asyncio", "pytest-timeout", "hypothesis"]
            pip = [PREFIX / "bin/python", "-I", "-m", "pip", "install", "-q", "--no-compile"]
            subprocess.run([*pip, f"{ROOT}[harbor]", *tools], check=True)
            finished.touch()


def start(folder, program, *arguments, cwd=None):
    """The checkout comes first on the path, so the copy that was installed is never used."""
    path = os.pathsep.join(map(str, (ROOT, ROOT / "graders", Path(__file__).parent)))
    environment = OFFLINE | {"PATH": os.environ["PATH"], "HOME": str(folder), "PYTHONPATH": path}
    environment |= {"ENVFARM_HOME": str(home()), "OPENAI_API_KEY": "none", "FROM_HOST": "lent"}
    return subprocess.Popen(
        [*NO_NETWORK, PREFIX / "bin" / program, *arguments],
        cwd=cwd or folder,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def run(folder, program, *arguments, cwd=None):
    with start(folder, program, *arguments, cwd=cwd) as process:
        try:
            output = process.communicate()[0]
        finally:
            process.kill()
    assert process.returncode == 0, output
    return output


def job(folder, *arguments):
    """The arguments that run the tasks under `folder` on QEMU."""
    options = ["--env", ENV, "--ek", "backend=qemu", "-n", "3", "-y", "-o", folder / "jobs"]
    return ["run", "-p", folder / "tasks", *options, *arguments]


def add_task(folder, name, settings=MACHINE, files=None):
    usual = {"task.toml": settings, "instruction.md": name, "tests/test.sh": CHECK}
    usual |= {"solution/solve.sh": "#!/bin/bash\ntouch /app/done\n"}
    task = write_files(folder / "tasks" / name, usual | (files or {}))
    (task / "environment").mkdir(exist_ok=True)
    return task


class Trial:
    def __init__(self, folder):
        self.folder = folder
        self.result = json.loads((folder / "result.json").read_text())
        self.task, self.agent = self.result["task_name"], self.result["agent_info"]["name"]
        self.error = self.result["exception_info"] or {}

    @property
    def outcome(self):
        """The reward that Harbor counts, and the type of the exception."""
        reward = (self.result["verifier_result"] or {}).get("rewards", {}).get("reward")
        assert self.result["reward_valid"] == (reward is not None)
        return reward, self.error.get("exception_type")

    def read(self, path):
        return (self.folder / path).read_text()


def trials(folder):
    return [Trial(path.parent) for path in sorted(folder.glob("jobs/*/*/result.json"))]
