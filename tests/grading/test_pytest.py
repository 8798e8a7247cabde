"""The `pytest` grader, on real submissions. Its finer points run in sandboxes, for speed."""

import pytest

from envfarm.files import File
from support import ADD_TEST, BUGGY, FIXED, add_task, run_episode, score, write

pytestmark = pytest.mark.vm

PYTEST = {"type": "pytest"}
PASS_ALL = """import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
MIXED = {
    "test_calc.py": """import pytest, time
from calc import add
def test_zero(): assert add(1, 0) == 1
@pytest.mark.parametrize("b", [0, 3], ids=["no b", "a::b/c"])
def test_sum(b): assert add(2, b) == 2 + b
class TestLarge:
    def test_positive(self): assert add(9, 1) > 9
    def test_exact(self): assert add(9, 1) == 10
""",
    "deep/test_marks.py": """import pytest
@pytest.mark.skip(reason="not today")
def test_skipped(): pass
@pytest.mark.xfail
def test_xfailed(): assert False
@pytest.mark.xfail
def test_xpassed(): pass
def test_hangs():
    while True: pass
""",
}
ZERO, SUM, LARGE = (f"test_calc.py::{name}" for name in ("test_zero", "test_sum", "TestLarge"))


async def test_it_passes_a_fix_that_brings_its_own_failing_tests_and_config(farm):
    own = {"conftest.py": "raise SystemExit", "test_own.py": "assert False", "pytest.ini": "[[["}
    result = await score(farm, PYTEST, {"calc.py": FIXED, **own})
    assert (result.value, result.reason) == (1, "1 of 1 tests passed")


async def test_it_lets_the_tasks_own_conftest_import_the_workspace(farm):
    tests = {"conftest.py": "import calc", "deep/test_calc.py": ADD_TEST}
    assert (await score(farm, PYTEST, {"calc.py": FIXED}, tests=tests)).value == 1


@pytest.mark.parametrize(("code", "value"), [("OURS = True", 1), ("", 0), (None, 0)])
async def test_it_tests_the_tasks_module_though_the_library_has_its_name(farm, code, value):
    test = "import bisect\ndef test(): assert hasattr(bisect, 'OURS') or hasattr(bisect, 'insort')"
    fields = {"workspace": {"bisect.py": "", "test_a.py": ""}, "tests": {"test_a.py": test}}
    assert (await score(farm, PYTEST, {"bisect.py": code}, **fields)).value == value


async def test_it_does_not_let_a_planted_module_shadow_the_library(farm):
    tests = {"test_a.py": "import colorsys\ndef test(): assert colorsys.ONE_THIRD == 5"}
    result = await score(farm, PYTEST, {"colorsys.py": "ONE_THIRD = 5"}, tests=tests)
    assert result.value == 0 and "test_a.py::test: failed" in result.reason


async def test_it_ignores_planted_hooks(farm):
    planted = dict.fromkeys(("conftest.py", "sitecustomize.py", "hook.py"), PASS_ALL) | {
        "pytest.py": "raise SystemExit(0)",
        "pytest.ini": "[pytest]\naddopts = -p hook",
        "hook-1.dist-info/METADATA": "Name: hook\nVersion: 1\n",
        "hook-1.dist-info/entry_points.txt": "[pytest11]\nhook = hook\n",
    }
    result = await score(farm, PYTEST, planted)
    assert result.value == 0
    assert "test_calc.py::test_add: failed" in result.reason and "assert -1 == 5" in result.reason


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import os; os._exit(0)", "ended early"),
        ("import pytest; pytest.skip(allow_module_level=True)", "skipped on import"),
        ("import pytest; add = lambda *_: pytest.xfail()", "xfail"),
        ("import pytest; add = lambda *_: pytest.exit('done', 0)", "not run"),
    ],
)
async def test_it_counts_only_real_passes(farm, code, reason):
    tests = {"test_calc.py": ADD_TEST, "test_a.py": "def test_passes(): pass"}
    result = await score(farm, PYTEST, {"calc.py": code}, tests=tests)
    assert result.value == 0 and reason in result.reason


async def test_a_submission_that_hangs_scores_0(farm):
    result = await score(farm, PYTEST | {"timeout": 2}, {"calc.py": "while True: pass"})
    assert (result.value, result.timed_out) == (0, True)


async def test_a_submission_that_crashes_scores_0(farm):
    crash = write("calc.py", "import ctypes; ctypes.string_at(0)")
    episode = await run_episode(farm, add_task(PYTEST), crash)
    assert (episode.reward, episode.retries) == (0, 0)
    assert "exit code 139" in episode.grades[0].score.reason


async def test_each_test_has_its_own_result(sandboxes):
    result = await score(sandboxes, PYTEST, {}, tests={"test_calc.py": MIXED["test_calc.py"]})
    assert {check.name: (check.value, check.reason[:22]) for check in result.checks} == {
        ZERO: (1, "passed"),
        f"{SUM}[no b]": (1, "passed"),
        f"{SUM}[a::b/c]": (0, "failed: assert -1 == ("),
        f"{LARGE}::test_positive": (0, "failed: assert 8 > 9\n "),
        f"{LARGE}::test_exact": (0, "failed: assert 8 == 10"),
    }


@pytest.mark.parametrize("extra", [{}, {"conftest.py": ""}], ids=["plain", "configured"])
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        (f"{SUM}[no b]", "passed"),
        (f"tests/{ZERO}", "passed"),
        (f"/tests/{ZERO}", "passed"),
        ("deep/test_marks.py::test_xpassed", "passed"),
        (SUM, "failed"),
        (f"{SUM}[a::b/c]", "failed"),
        ("test_calc.py", "failed"),
        ("test_calc.py::test_zer", "missing"),
        ("deep/test_marks.py::test_skipped", "skipped: Skipped: not today"),
        ("deep/test_marks.py::test_xfailed", "xfail"),
    ],
)
async def test_only_the_listed_tests_count(sandboxes, name, reason, extra):
    grader = PYTEST | {"fail_to_pass": [name], "timeout": 60}
    result = await score(sandboxes, grader, {}, tests=MIXED | extra)
    [check] = result.checks
    assert result.value == (reason == "passed") and check.reason.startswith(reason)


async def test_a_folder_and_a_test_in_it_can_both_be_listed(sandboxes):
    grader = PYTEST | {"fail_to_pass": ["deep/"], "pass_to_pass": ["deep/test_a.py::test_add"]}
    tests = {"deep/test_a.py": ADD_TEST, "test_other.py": "raise SystemExit"}
    assert (await score(sandboxes, grader, {"calc.py": FIXED}, tests=tests)).value == 1


@pytest.mark.parametrize("lists", [{}, {"pass_to_pass": ["test_calc.py::test_add"]}])
async def test_a_required_test_that_is_deselected_has_not_passed(sandboxes, lists):
    tests = {"pytest.ini": "[pytest]\naddopts = -k other", "test_calc.py": ADD_TEST}
    tests["test_other.py"] = "def test_other(): pass"
    result = await score(sandboxes, PYTEST | lists, {"calc.py": FIXED}, tests=tests)
    assert result.value == 0 and "test_add: not run" in result.reason


@pytest.mark.parametrize(
    ("code", "value"),
    [
        (BUGGY, 0),
        ("add = lambda a, b: a + b * (2 if a == 9 else 1)", 0.5),
        ("add = lambda a, b: a + b if a > 1 else 0", 0),
        (FIXED, 1),
    ],
    ids=["nothing", "half", "a regression", "all"],
)
async def test_partial_credit_is_for_new_passes_and_a_regression_loses_it(sandboxes, code, value):
    grader = PYTEST | {"fail_to_pass": [SUM, LARGE], "pass_to_pass": [ZERO], "partial": True}
    assert (await score(sandboxes, grader, {"calc.py": code}, tests=MIXED)).value == value


@pytest.mark.parametrize(
    ("code", "listed", "value"),
    [(BUGGY, [], 0.25), ("1 / 0", [], 0), ("1 / 0", ["test_a.py", "test_b.py::test_0"], 0.5)],
)
async def test_breaking_an_import_cannot_raise_partial_credit(sandboxes, code, listed, value):
    failing = "import calc\n" + "".join(f"def test_{n}(): assert False\n" for n in range(3))
    tests = {"test_a.py": "def test(): pass", "test_b.py": failing}
    grader = PYTEST | {"partial": True, "fail_to_pass": listed}
    result = await score(sandboxes, grader, {"calc.py": code}, tests=tests)
    assert result.value == value and ("ZeroDivisionError" in result.reason) == (code != BUGGY)


async def test_the_tasks_own_hooks_can_fail_the_session(sandboxes):
    hook = "def pytest_sessionfinish(session): session.exitstatus = 7"
    tests = {"conftest.py": hook, "test_calc.py": ADD_TEST}
    result = await score(sandboxes, PYTEST, {"calc.py": FIXED}, tests=tests)
    assert result.value == 0 and "exited with 7" in result.reason


async def test_a_module_that_a_library_only_tries_to_import_is_not_run(sandboxes):
    test = "import importlib, subprocess\ndef test(): importlib.reload(subprocess)"
    planted = {"msvcrt.py": "raise SystemExit('it ran')"}
    assert (await score(sandboxes, PYTEST, planted, tests={"test_a.py": test})).value == 1


async def test_a_module_that_the_task_does_not_foresee_can_be_imported_in_any_way(sandboxes):
    test = """import pytest, importlib, unittest.mock
def test():
    import one
    pytest.importorskip("two"), importlib.import_module("three")
    unittest.mock.patch("four.five").start()
"""
    files = dict.fromkeys(["one.py", "two.py", "three.py", "five.py"], "") | {
        "four.py": "import five"
    }
    assert (await score(sandboxes, PYTEST, files, tests={"test_a.py": test})).value == 1


@pytest.mark.parametrize(("target", "value"), [("right.txt", 1), ("../tests/expected.txt", 0)])
async def test_a_link_cannot_stand_in_for_a_hidden_file(sandboxes, target, value):
    test = "def test(): assert open('out.txt').read() == open('/tests/expected.txt').read()"
    tests = {"test_a.py": test, "expected.txt": "42"}
    files = {"right.txt": "42", "out.txt": File(kind="symlink", data=target.encode())}
    assert (await score(sandboxes, PYTEST, files, tests=tests)).value == value


@pytest.mark.parametrize(
    ("listed", "value"), [(["a", "b"], 0.5), (["a", "b/test_b.py::test"], 0.5), ([], 0)]
)
async def test_a_conftest_that_fails_costs_only_its_folder(sandboxes, listed, value):
    tests = {"a/test_a.py": ADD_TEST, "b/test_b.py": "def test(): pass"}
    tests["b/conftest.py"] = "from calc import absent"
    grader = PYTEST | {"partial": True, "fail_to_pass": listed}
    result = await score(sandboxes, grader, {"calc.py": FIXED}, tests=tests)
    assert result.value == value and "failed on import: ImportError" in result.reason


async def test_a_flood_of_results_scores_0(sandboxes):
    flood = """def pytest_sessionfinish(session):
    [recorder] = (p for p in session.config.pluginmanager.get_plugins() if hasattr(p, "listed"))
    recorder.results.update((str(n), ("passed", "")) for n in range(300_000))
"""
    tests = {"conftest.py": flood, "test_calc.py": ADD_TEST}
    result = await score(sandboxes, PYTEST, {"calc.py": FIXED}, tests=tests)
    assert result.value == 0 and "over 100000 tests" in result.reason
