"""Links the submitted files in among the hidden tests, so that the repository is whole again.

Tests then find packages, data and each other where they always were. layout.json names what is
linked, so a file that the policy adds can neither replace a test nor shadow a library.
"""

import json
import os
import sys


def _overlay(tests: str, workspace: str) -> None:
    with open(f"{tests}/.envfarm/layout.json") as file:
        layout = json.load(file)
    links = layout["links"]
    for package in layout["packages"]:
        if os.path.isdir(f"{workspace}/{package}"):
            names = set(os.listdir(f"{workspace}/{package}")) - {"conftest.py", "__pycache__"}
            links += [f"{package}/{name}" for name in names]
    for path in links:
        if not os.path.lexists(f"{tests}/{path}"):
            os.makedirs(os.path.dirname(f"{tests}/{path}"), exist_ok=True)
            os.symlink(f"{workspace}/{path}", f"{tests}/{path}")
    roots = [os.path.normpath(f"{tests}/{root}") for root in layout["roots"]]
    sys.path[:0] = roots
    os.environ["PYTHONPATH"] = os.pathsep.join(roots)
    os.chdir(tests)


_overlay(os.path.dirname(__file__), "/workspace")

# The repository's own conftest.py belongs at this path, so it runs as this module.
if os.path.exists(".envfarm/root_conftest.py"):
    with open(".envfarm/root_conftest.py", "rb") as _file:
        exec(compile(_file.read(), os.path.abspath(_file.name), "exec"))
