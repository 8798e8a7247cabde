"""Runs the tests that make connections, in namespaces that no packet can leave.

To run some of them: ENVFARM_SEALED_ARGS='-k fork' pytest tests/network/test_sealed.py
"""

import os
import shlex
import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.vm
@pytest.mark.usefixtures("farm")
@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_guests_against_servers_in_a_made_up_internet(pytestconfig, marks):
    unshare = ["unshare", "--net", "--mount", *(["--map-root-user"] if os.getuid() else [])]
    chosen = [f"--backend={name}" for name in pytestconfig.getoption("backend") or ()]
    arguments = ["-m", marks, *chosen, *shlex.split(os.environ.get("ENVFARM_SEALED_ARGS", ""))]
    tests = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "tests/network/sealed.py"]
    assert subprocess.run([*unshare, *tests, *arguments], cwd=ROOT).returncode == 0
