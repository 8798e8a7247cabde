"""Which module an import finds in the `pytest` grader: hidden, installed or submitted."""

import json
import os
import signal
import subprocess
import sys
import zlib

import pytest

from envfarm_graders.layout import hidden_helpers, own_modules
from envfarm_graders.runners import standby_command
from support import ADD_TEST, BUGGY, FIXED, add_task, score, write_files

vm = pytest.mark.vm

PYTEST = {"type": "pytest"}
CHECK, LENIENT = "def check(a, b): assert a == b", "def check(a, b): pass"


def checked_by(module):
    return f"from {module} import check\nfrom calc import add\ndef test(): check(add(2, 3), 5)"


@vm
@pytest.mark.parametrize(
    ("helper", "hidden", "planted"),
    [
        ("tests/helpers", [], []),
        ("tests/helpers", [], ["tests/__init__.py"]),
        ("tests/helpers", ["__init__.py"], ["tests/__init__.py"]),
        ("tests/deep/helpers", ["conftest.py"], ["tests/__init__.py", "tests/deep/__init__.py"]),
    ],
)
async def test_a_hidden_helper_wins_in_the_package_tests(sandboxes, helper, hidden, planted):
    tests = {"test_a.py": checked_by(helper.replace("/", ".")), f"{helper[6:]}.py": CHECK}
    tests |= dict.fromkeys(hidden, "")
    cheat = {f"{helper}.py": LENIENT} | dict.fromkeys(planted, "raise SystemExit")
    assert "failed: AssertionError" in (await score(sandboxes, PYTEST, cheat, tests=tests)).reason
    assert (await score(sandboxes, PYTEST, {"calc.py": FIXED}, tests=tests)).value == 1


@vm
@pytest.mark.parametrize(
    ("module", "visible", "hidden"),
    [
        ("tests.helpers", "tests/helpers.py", ["test_a.py"]),
        ("tests.helpers", "tests/helpers.py", ["test_a.py", "__init__.py"]),
        ("tests.helpers", "tests/helpers.py", ["tests/test_a.py", "tests/__init__.py"]),
        ("tests.helpers", "tests/helpers.py", ["helpers/test_a.py"]),
        ("tests.helpers", "src/tests/helpers.py", ["test_a.py"]),
        ("tests", "tests/__init__.py", ["test_a.py"]),
    ],
)
async def test_a_helper_that_is_only_visible_is_found(sandboxes, module, visible, hidden):
    tests = dict.fromkeys(hidden, "") | {hidden[0]: checked_by(module)}
    result = await score(sandboxes, PYTEST, {"calc.py": FIXED, visible: CHECK}, tests=tests)
    assert result.value == 1, result.reason


@vm
@pytest.mark.parametrize("folder", ["", "late/"])
@pytest.mark.parametrize(
    ("files", "value"),
    [
        ({"calc.py": "from utils import add", "utils.py": FIXED}, 1),
        ({"calc.py": "import utils.a\nadd = utils.a.add", "src/utils/a.py": FIXED}, 1),
        ({"calc.py": f"import utils\n{BUGGY}", "utils.py": LENIENT}, 0),
    ],
)
async def test_each_side_gets_its_own_module_of_one_name(sandboxes, folder, files, value):
    tests = {f"{folder}test_b.py": checked_by("utils"), f"{folder}utils.py": CHECK}
    tests["early/test_a.py"] = "import calc"
    result = await score(sandboxes, PYTEST, files, tests=tests)
    assert result.value == value and len(result.checks) == 1, result.reason


@vm
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"pytest.ini": "[pytest]\npythonpath = /workspace/src /workspace"},
        {"conftest.py": "import sys; sys.path.insert(0, 'src')"},
    ],
)
async def test_src_is_importable_and_shadows_only_what_the_task_names(sandboxes, config):
    test = """import bisect, colorsys, importlib, subprocess, kit
def test():
    assert bisect.OURS and colorsys.ONE_THIRD < 1
    importlib.reload(subprocess)
"""
    planted = dict.fromkeys(["src/colorsys.py", "colorsys.py", "src/msvcrt.py"], "1 / 0")
    fields = {"workspace": {"src/bisect.py": "OURS = True"}, "tests": {"test_a.py": test} | config}
    result = await score(sandboxes, PYTEST, planted | {"src/kit/__init__.py": ""}, **fields)
    assert result.value == 1, result.reason


@pytest.mark.parametrize(
    ("files", "test", "names"),
    [
        (["a.py", "src/b.py", "src/c/__init__.py", "src/c/d.py"], "", ["a", "b", "c"]),
        (["src/__init__.py", "src/logging.py"], "", ["src"]),
        (["src/logging.py"], "from src.logging import log", []),
    ],
)
def test_src_holds_top_level_modules_unless_it_is_a_package(files, test, names):
    task = add_task(workspace=dict.fromkeys(files, ""), solution={}, tests={"test_a.py": test})
    assert own_modules(task) == names


def test_a_hidden_module_claims_a_name_only_from_a_folder_on_the_path():
    files = ["test_a.py", "a.py", "b/__init__.py", "b/test_b.py", "b/no.py", "data/calc.py"]
    files += ["deep/conftest.py", "deep/c/__init__.py"]
    assert hidden_helpers(add_task(tests=dict.fromkeys(files, ""))) == ["a", "b", "c"]


def test_the_runner_holds_on_the_hosts_newer_pytest(tmp_path):
    """It looks for plugins on `pythonpath`, and loads each conftest.py later."""
    workspace, tests = tmp_path / "workspace", tmp_path / "tests"
    planted = {"hook.py": "1 / 0", "hook-1.dist-info/METADATA": "Name: hook\nVersion: 1\n"}
    planted["hook-1.dist-info/entry_points.txt"] = "[pytest11]\nhook = hook\n"
    write_files(workspace / "src", planted | {"calc.py": FIXED})
    hidden = {"pytest.ini": f"[pytest]\npythonpath = {workspace}/src", "b/conftest.py": "1 / 0"}
    write_files(tests, hidden | {"a/test_a.py": ADD_TEST, "b/test_b.py": ADD_TEST})
    request = {"roots": [str(workspace)], "modules": [], "helpers": []}
    request["listed"] = ["a", "b/test_b.py"]
    argv = [sys.executable, *standby_command("run_pytest")[3:], tests]
    env = os.environ | {"ENVFARM_WORKSPACE": str(workspace)}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as runner:
        os.waitpid(runner.pid, os.WUNTRACED)
        runner.send_signal(signal.SIGCONT)
        output, _ = runner.communicate(json.dumps(request).encode())
    results = json.loads(zlib.decompress(output))["results"]
    outcomes = {name: outcome for name, (outcome, _) in results.items()}
    assert outcomes == {"a/test_a.py::test_add": "passed", "b": "failed on import"}
