"""Rows of SWE-bench and SWE-smith, and the patches and logs that go with them."""

import difflib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm.errors import InputError
from envfarm.formats.foreign import is_foreign_row, load_foreign_row
from envfarm.formats.foreign.patches import touched
from envfarm.grading.loading import graders_of
from envfarm_graders.logs import read_log


def change(path):
    return f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-a\n+b\n"


BENCH = {
    "instance_id": "Acme__calc-12",
    "repo": "Acme/calc",
    "base_commit": "abc123",
    "problem_statement": "Fix add.",
    "hints_text": "Use a plus.",
    "patch": change("calc.py"),
    "test_patch": change("tests/deep/test_calc.py") + change("tests/data.json"),
    "FAIL_TO_PASS": json.dumps(["tests/deep/test_calc.py::test_add[a"]),
    "PASS_TO_PASS": ["tests/deep/test_calc.py::test_add[a", "tests/test_old.py::test", "[100%]"],
    "eval_script": None,
}
SMITH = {
    "instance_id": "acme__calc.0123abcd.lm_rewrite__x1",
    "repo": "swesmith/acme__calc.0123abcd",
    "problem_statement": "Fix add.",
    "patch": change("calc.py"),
    "FAIL_TO_PASS": ["tests/test_calc.py::test_add", "calc.py::calc.add", "shop.py::shop.total"],
    "PASS_TO_PASS": ["tests/test_old.py::test"],
}


def load(row):
    return load_foreign_row(row, "/nowhere/rows.jsonl:3")[1]


def test_a_swe_bench_row_becomes_a_task():
    task = load(BENCH)
    assert task.image == "swebench/sweb.eval.x86_64.acme_1776_calc-12:latest"
    assert (task.name, task.instruction, task.workdir) == ("Acme__calc-12", "Fix add.", "/testbed")
    assert task.tags == ["format:swe-bench", "repo:Acme/calc"]
    [grader] = graders_of(task)
    assert grader.listed == ["tests/deep/test_calc.py::test_add[a", "tests/test_old.py::test"]
    assert grader.protected == ["tests/data.json", "tests/deep/test_calc.py", "tests/test_old.py"]


def test_a_swe_smith_row_hides_failing_tests_but_not_code_with_doctests():
    task = load(SMITH)
    assert task.image == "swebench/swesmith.x86_64.acme_1776_calc.0123abcd"
    assert task.tags == ["format:swe-smith", "repo:acme/calc"]
    assert graders_of(task)[0].from_image == ["tests/test_calc.py"]


@pytest.mark.parametrize(
    ("repo", "log", "ending"),
    [
        ("django/django", "unittest", "--parallel 1 deep.test_calc"),
        ("sympy/sympy", "sympy", "bin/test -C --verbose tests/deep/test_calc.py"),
        ("pallets/flask", "pytest", "pytest -rA tests/deep/test_calc.py"),
    ],
)
def test_an_official_repository_has_its_own_command(repo, log, ending):
    task = load(BENCH | {"repo": repo, "version": 4.1})
    assert task.tests["eval.sh"].data.decode().endswith(f"{ending}\n")
    assert graders_of(task)[0].log == log


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (BENCH | {"FAIL_TO_PASS": "[]"}, "FAIL_TO_PASS: "),
        (BENCH | {"FAIL_TO_PASS": "['a']"}, "FAIL_TO_PASS: should be a list"),
        (BENCH | {"test_patch": None}, "test_patch: required"),
        (BENCH | {"test_patch": "prose"}, "test_patch: should be a unified diff"),
        (BENCH | {"test_patch": change("../x.py")}, "test_patch: .* not a plain relative path"),
        (BENCH | {"base_commit": "$(id)"}, "base_commit: should be a git commit"),
        (BENCH | {"eval_type": "fail_only"}, "eval_type: .* 'fail_only'"),
        (BENCH | {"log_parser": "parse_log_maven"}, "log_parser: .* 'parse_log_maven'"),
        (BENCH | {"eval_script": "make test"}, "eval_script: should have the lines"),
        (BENCH | {"image_assets": '{"test_patch": ["a.png"]}'}, "image_assets: .* picture"),
        (BENCH | {"install_config": {}}, "install_config: unknown key"),
        (SMITH | {"problem_statement": ""}, "problem_statement: is empty"),
        (SMITH | {"FAIL_TO_PASS": ["TestAdd"], "PASS_TO_PASS": []}, "repo: .* not pytest's"),
    ],
)
def test_a_row_that_cannot_be_run_is_named(row, message):
    assert is_foreign_row(row)
    with pytest.raises(InputError, match=rf"rows\.jsonl:3: {message}"):
        load(row)


def test_a_native_row_is_not_foreign():
    assert not any(map(is_foreign_row, [{"name": "a"}, {"instance_id": "a", "graders": []}, []]))


def test_every_kind_of_change_names_its_paths():
    patch = (
        "diff --git a/old name b/new name\nrename from old name\nrename to new name\n"
        'diff --git "a/caf\\303\\251.png" "b/caf\\303\\251.png"\nBinary files differ\n'
        "diff --git a/empty b/empty\ndeleted file mode 100644\n"
        "--- a/gone.py\n+++ /dev/null\n@@ -1 +0,0 @@\n-x\n"
        "--- /dev/null\n+++ b/a b.py\t\r\n@@ -0,0 +1 @@\n+x\n"
    )
    kept = dict.fromkeys(["new name", "café.png", "a b.py"], True)
    assert touched(patch) == kept | dict.fromkeys(["old name", "empty", "gone.py"], False)


LINES = st.lists(st.sampled_from(["-- a/x\n", "++ b/y\n", "@@ -1 +1 @@\n", "\n", "text\n"]))


@given(LINES, LINES)
def test_a_files_content_is_never_taken_for_a_header(old, new):
    patch = "".join(difflib.unified_diff(old, new, "a/one", "b/one")) + change("two")
    assert set(touched(patch)) == ({"two"} if old == new else {"one", "two"})


def outcomes(log, kind):
    return {name: result.outcome for name, result in read_log(log, kind).items()}


@given(st.lists(st.sampled_from(["a", " ", " - ", " PASSED", "::", "[", "é"])).map("".join))
def test_a_pytest_parameter_may_hold_anything(parameter):
    name = f"t.py::test[{parameter}]"
    for line in (
        f"FAILED {name} - assert [1] - 2",
        f"{name} FAILED [ 50%]",
        f"[gw1] FAILED {name}",
    ):
        assert outcomes(line, "pytest") == {name: "failed"}
    assert outcomes(f"PASSED {name}] - x]", "pytest") == {f"{name}] - x]": "passed"}


def test_a_failure_outranks_a_pass_that_is_printed_later():
    log = "\x1b[31mERROR\x1b[0m t.py::a\r\nPASSED t.py::a\nXFAIL t.py::b - known\n"
    assert outcomes(log, "pytest") == {"t.py::a": "error", "t.py::b": "passed"}


def test_unittests_log_is_read_through_docstrings_and_noise():
    log = """test_a (m.T) ... ok
test_b (m.T)
Says what it does. ... FAIL
test_c (m.T) ... some output
more
ok
test_d (m.T) ... skipped 'no database'
"""
    assert outcomes(log, "unittest") == {
        "test_a (m.T)": "passed",
        "Says what it does.": "failed",
        "test_c (m.T)": "passed",
        "test_d (m.T)": "skipped",
    }


def test_sympys_log_is_read():
    log = "sympy/tests/test_a.py[3]\ntest_one ok\ntest_two E\ntest_three F      [FAIL]\n"
    assert outcomes(log, "sympy") == {
        "test_one": "passed",
        "test_two": "error",
        "test_three": "failed",
    }
