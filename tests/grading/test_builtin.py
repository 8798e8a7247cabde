"""The built-in graders, on real submissions in real VMs."""

import pytest

from envfarm import Attempt
from envfarm.episode import Episode, Status
from envfarm.farm.link import Link
from envfarm.grading.loading import graders_of
from support import ADD_CASES, ADD_TEST, BUGGY, FIXED, add_task

pytestmark = pytest.mark.vm

PYTEST = {"type": "pytest"}
PASS_ALL = """import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
ALWAYS_EQUAL = "class Any(int):\n    __eq__ = lambda *_: True\nadd = lambda a, b: Any()\n"


async def score(farm, grader, submission, **fields):
    task = add_task(grader, **fields)
    episode = Episode(id="e", task=task.name, status=Status.FINISHED, submission=submission)
    return await graders_of(task)[0].grade(Attempt(task, episode, farm))


async def test_pytest_passes_a_fix_that_brings_its_own_failing_tests_and_config(farm):
    own = {"conftest.py": "raise SystemExit", "test_own.py": "assert False", "pytest.ini": "[[["}
    result = await score(farm, PYTEST, {"calc.py": FIXED, **own})
    assert (result.value, result.reason) == (1, "1 of 1 tests passed")


async def test_pytest_lets_the_tasks_own_conftest_import_the_workspace(farm):
    tests = {"conftest.py": "import calc", "deep/test_calc.py": ADD_TEST}
    assert (await score(farm, PYTEST, {"calc.py": FIXED}, tests=tests)).value == 1


@pytest.mark.parametrize(("code", "value"), [("OURS = True", 1), ("", 0), (None, 0)])
async def test_pytest_tests_the_tasks_module_though_the_library_has_its_name(farm, code, value):
    test = "import bisect\ndef test(): assert hasattr(bisect, 'OURS') or hasattr(bisect, 'insort')"
    fields = {"workspace": {"bisect.py": "", "test_a.py": ""}, "tests": {"test_a.py": test}}
    assert (await score(farm, PYTEST, {"bisect.py": code}, **fields)).value == value


async def test_pytest_does_not_let_a_planted_module_shadow_the_library(farm):
    tests = {"test_a.py": "import colorsys\ndef test(): assert colorsys.ONE_THIRD == 5"}
    result = await score(farm, PYTEST, {"colorsys.py": "ONE_THIRD = 5"}, tests=tests)
    assert result.value == 0 and "test_a.py::test: failed" in result.reason


async def test_pytest_ignores_planted_hooks(farm):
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
async def test_pytest_counts_only_real_passes(farm, code, reason):
    tests = {"test_calc.py": ADD_TEST, "test_a.py": "def test_passes(): pass"}
    result = await score(farm, PYTEST, {"calc.py": code}, tests=tests)
    assert result.value == 0 and reason in result.reason


@pytest.mark.parametrize("grader", [PYTEST, ADD_CASES], ids=["pytest", "cases"])
async def test_a_submission_that_hangs_scores_0(farm, grader):
    result = await score(farm, grader | {"timeout": 2}, {"calc.py": "while True: pass"})
    assert (result.value, result.timed_out) == (0, True)


@pytest.mark.parametrize(
    ("code", "value", "reason"),
    [
        (FIXED + "print('noise')", 1, "all 1 cases passed"),
        (BUGGY, 0, "cases[0]: got -1, expected 5"),
        (ALWAYS_EQUAL, 0, "got 0, expected 5"),
        ("add = lambda a, b: {5}", 0, "not JSON serializable"),
        ("def add(", 0, "raised SyntaxError"),
        ("import os; os._exit(0)", 0, "gave no result"),
        (None, 0, "raised ModuleNotFoundError"),
    ],
)
async def test_cases_compares_a_functions_plain_results(farm, code, value, reason):
    result = await score(farm, ADD_CASES, {"calc.py": code})
    assert result.value == value and reason in result.reason


async def test_cases_passes_keywords_and_nulls(farm):
    case = '{"args": [null], "kwargs": {"b": {"k": true}}, "expect": [null, {"k": true}]}'
    grader = ADD_CASES | {"cases": [case]}
    assert (await score(farm, grader, {"calc.py": "add = lambda a, b: (a, b)"})).value == 1


@pytest.mark.parametrize(
    ("script", "value"),
    [('echo "$1$(cat)"; exit 3', 1), ("echo no; exit 3", 0), ('echo "$1$(cat)"', 0)],
)
async def test_cases_compares_a_programs_output_and_exit_code(farm, script, value):
    case = {"args": ["a $b"], "stdin": "!", "expect": "a $b!", "exit_code": 3}
    grader = {"type": "cases", "command": "sh run.sh", "cases": [case]}
    assert (await score(farm, grader, {"run.sh": script})).value == value


@pytest.mark.parametrize("target", [{"function": "calc:add"}, {"command": "cat"}])
async def test_expected_answers_and_hidden_tests_never_enter_a_cases_vm(farm, monkeypatch, target):
    sent, send = [], Link._send

    async def spy(link, header, payload=b""):
        sent.append(repr(header).encode() + payload)
        return await send(link, header, payload)

    monkeypatch.setattr(Link, "_send", spy)
    grader = {"type": "cases", "cases": [{"args": ["QUESTION"], "expect": "ANSWER"}], **target}
    await score(farm, grader, {}, tests={"test_a.py": "ANSWER"})
    assert b"QUESTION" in b"".join(sent) and b"ANSWER" not in b"".join(sent)
