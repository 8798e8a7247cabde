"""A task that no submission can pass is an `error`, and no submission can make a task look so."""

import pytest

from envfarm import InputError
from envfarm.errors import GraderError
from envfarm.grading.loading import graders_of
from support import ADD_TEST, FIXED, add_task, run_episode, score, write

vm = pytest.mark.vm

PYTEST = {"type": "pytest"}
TESTS = {"test_calc.py": ADD_TEST}
BAD_OPTION = {"pytest.ini": "[pytest]\naddopts = --no-such"}


@vm
@pytest.mark.parametrize(
    ("files", "message"),
    [
        (BAD_OPTION, "unrecognized arguments: --no-such"),
        ({"pytest.ini": "[[["}, "pytest.ini:1"),
        ({"test_b.py": "\ndef test(:"}, "tests/test_b.py: line 2"),
        ({"conftest.py": "def f(:"}, "tests/conftest.py: line 1"),
        ({"b/conftest.py": "def f(:", "b/test_b.py": ""}, "tests/b/conftest.py: line 1"),
    ],
)
async def test_broken_hidden_files_give_no_score(sandboxes, files, message):
    with pytest.raises(GraderError, match=message):
        await score(sandboxes, PYTEST, {"calc.py": FIXED}, tests=TESTS | files)


@vm
@pytest.mark.parametrize(
    ("code", "files"),
    [
        ("def add(:", {}),
        ("open('/tests/test_z.py', 'w').write('def f(:')", {"test_z.py": ""}),
        ("", {"conftest.py": "from calc import absent"}),
        ("", BAD_OPTION | {"conftest.py": "pytest_plugins = ['calc']"}),
        ("", {"conftest.py": "import pytest\ndef pytest_configure(): raise pytest.UsageError"}),
    ],
)
async def test_what_a_submission_may_have_caused_scores_0(sandboxes, code, files):
    assert (await score(sandboxes, PYTEST, {"calc.py": code}, tests=TESTS | files)).value == 0


@vm
async def test_a_broken_file_that_no_listed_test_needs_is_no_error(sandboxes):
    tests = TESTS | {"test_other/conftest.py": "def f(:"}
    grader = PYTEST | {"fail_to_pass": ["test_calc.py"]}
    assert (await score(sandboxes, grader, {}, tests=tests)).value == 0


@vm
async def test_a_carried_machine_is_never_believed(sandboxes):
    task = add_task(PYTEST, carry="disk", tests={"test_a.py": "def f(:"})
    assert (await run_episode(sandboxes, task, write("calc.py", FIXED))).reward == 0


@vm
async def test_a_program_that_the_image_lacks_is_an_error(sandboxes):
    with pytest.raises(GraderError, match="image has no program 'no-such'"):
        await score(sandboxes, {"type": "command", "command": "no-such /tests 2>&1 && true"}, {})


@vm
@pytest.mark.parametrize(
    ("command", "setup"),
    [
        ("bash run.sh", []),
        ("./built", []),
        ("no-such || bash run.sh", []),
        ("built", ["ln -s /workspace/built /usr/local/bin/built"]),
    ],
)
async def test_a_127_that_a_submission_may_have_caused_scores_0(sandboxes, command, setup):
    grader = {"type": "command", "command": command}
    assert (await score(sandboxes, grader, {"run.sh": "exit 127"}, setup=setup)).value == 0


@pytest.mark.parametrize("name", ["tests/", "/tests", "/tests/", "."])
def test_listing_the_whole_folder_is_refused_with_the_way_to_say_it(name):
    with pytest.raises(InputError, match=r"fail_to_pass: .* with no lists, every test is required"):
        graders_of(add_task(PYTEST | {"fail_to_pass": [name]}))
