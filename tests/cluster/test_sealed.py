"""Ray calls outside addresses, so its tests run where there is no network but loopback.

Each file in `sealed/` gets a namespace of its own. To run some of its tests:

    ENVFARM_SEALED_ARGS='-k drain' pytest -m slow tests/cluster/test_sealed.py -k hosts
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.sealing import SEALED
from cluster import seaweed
from overlay_stack import QUIET
from support import ROOT

FILES = sorted(Path(__file__).with_name("sealed").glob("test_*.py"))
IN_CI = {"test_smoke"}


@pytest.mark.vm
@pytest.mark.timeout(3000)
@pytest.mark.usefixtures("farm")
@pytest.mark.parametrize(
    "file",
    [pytest.param(f, id=f.stem, marks=() if f.stem in IN_CI else pytest.mark.slow) for f in FILES],
)
def test_on_real_ray_nodes(file):
    if file.stem == "test_depot":
        seaweed.install()
    arguments = shlex.split(os.environ.get("ENVFARM_SEALED_ARGS", ""))
    tests = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", file, *arguments]
    command = [*SEALED, *tests]
    assert subprocess.run(command, cwd=ROOT, env=os.environ | QUIET).returncode == 0
