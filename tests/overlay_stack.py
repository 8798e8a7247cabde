"""Packages that a slow test lays over the project's own, with no network but loopback."""

import os
import subprocess
import sys

from filelock import FileLock

from benchmarks.sealing import NO_NETWORK
from support import CACHE, ROOT

QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


def run_over(name, packages, *arguments, cwd):
    """Runs Python with these packages, which are installed once. Returns what it printed."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not (finished := CACHE / name / "finished").exists():
            pip = [sys.executable, "-m", "pip", "-q", "install", "-c", ROOT / "constraints.txt"]
            subprocess.run([*pip, "--upgrade", "--target", CACHE / name, *packages], check=True)
            finished.touch()
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(CACHE / name)]))
    environment = os.environ | QUIET | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*NO_NETWORK, sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout
