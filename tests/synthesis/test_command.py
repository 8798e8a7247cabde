"""`envfarm task synth`, from a repository to tasks that are played."""

import subprocess

import pytest
from typer.testing import CliRunner

from envfarm.authoring.synthesis.assembly import intact_task
from envfarm.authoring.synthesis.journal import JOURNAL
from envfarm.authoring.synthesis.lab import Job, Lab
from envfarm.authoring.synthesis.project import Project
from envfarm.cli.task import app
from envfarm.errors import InputError
from envfarm.formats.task_folder import load_task_folder
from json_support import read_json_output
from support import ENVFARM, envfarm, read_rows, run_episode, shell, wait_for, write, write_files
from synthesis.sample import BEFORE_THE_FIX, FILES, NUMBERS, make_checkout

PATH = "src/odds/numbers.py"
TESTS = "tests/test_numbers.py::"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Killed after its first task, and then resumed."""
    root = tmp_path_factory.mktemp("synth")
    repository, out = make_checkout(root / "mon dépôt"), root / "out"
    arguments = ["task", "synth", repository, "-o", out, "--count", "3", "--backend", "process"]
    with subprocess.Popen([*ENVFARM, *arguments, "--set", "concurrency=1"]) as first:
        wait_for(lambda: list(out.glob("*/task.toml")) or first.poll() is not None)
        first.kill()
    before = (out / JOURNAL).read_bytes()
    result = envfarm(*arguments)
    assert result.returncode == 0, result.stderr
    tasks = {path.name: load_task_folder(path) for path in out.iterdir() if path.is_dir()}
    return {task.tags[0]: task for task in tasks.values()}, out, before, result.stdout


@pytest.mark.vm
def test_a_killed_run_goes_on_to_a_task_by_each_method(made):
    tasks, out, before, report = made
    assert sorted(tasks) == ["synth:delete", "synth:plant", "synth:revert"]
    assert (out / JOURNAL).read_bytes().startswith(before)
    _, *rows = read_rows(out / JOURNAL)
    assert len({row["candidate"] for row in rows}) == len(rows)
    assert {path.name for path in out.iterdir()} == {JOURNAL, *(t.name for t in tasks.values())}
    assert "Tests: 6 used; 3 failed, flaked or were skipped." in report
    assert "could not import absent_library" in report


@pytest.mark.vm
def test_json_has_the_tasks_and_the_yield(made):
    tasks, out, *_ = made
    arguments = (out.parent / "mon dépôt", "-o", out, "--count", 3, "--json")
    report = read_json_output(envfarm("task", "synth", *arguments))
    assert list(report) == ["out", "tasks", "methods", "notes"] and report["out"] == str(out)
    assert sorted(report["tasks"]) == sorted(task.name for task in tasks.values())
    assert list(report["methods"]) == ["plant", "delete", "revert"]
    for counts in report["methods"].values():
        assert counts["tried"] - sum(counts["rejected"].values()) == counts["kept"] == 1


@pytest.mark.vm
def test_a_task_requires_the_steady_tests_and_is_tagged(made):
    task = made[0]["synth:revert"]
    (grader,) = task.graders
    assert grader.fail_to_pass == [f"{TESTS}test_clamp[50-10]"]
    assert grader.pass_to_pass == [
        "src/odds/test_words.py::test_shout",
        *(f"{TESTS}test_clamp[{case}]" for case in ("-5-0", "4-4")),
        *(f"{TESTS}test_{name}" for name in ("countdown", "nothing_to_count")),
    ]
    assert task.workspace[PATH].data == BEFORE_THE_FIX.encode()
    assert {"repo:odds-and-ends", "function:odds.numbers.clamp"} < set(task.tags)
    assert "AssertionError: assert 50 == 10" in task.instruction


FAILS = "raise SystemExit('the policy wrote this')\n"
OWN_WAY = [
    write("src/odds/helper.py", NUMBERS),
    write(PATH, "from .helper import *\n"),
    *(write(path, FAILS) for path in ("src/odds/test_words.py", "src/odds/conftest.py")),
    *(write(path, FAILS) for path in ("tests/test_numbers.py", "conftest.py", "src/json.py")),
]
BREAKS_ANOTHER = [write(PATH, NUMBERS), shell("sed -i s/upper/lower/ src/odds/words.py")]


@pytest.mark.vm
@pytest.mark.parametrize(("calls", "reward"), [(OWN_WAY, 1), (BREAKS_ANOTHER, 0)])
async def test_any_fix_pays_unless_it_breaks_other_code(sandboxes, made, calls, reward):
    episode = await run_episode(sandboxes, made[0]["synth:revert"], *calls)
    assert episode.reward == reward, episode.grades


@pytest.mark.vm
async def test_the_lab_cuts_a_hang_short_and_finds_the_images_copy(sandboxes, tmp_path):
    ours = {"src/iniconfig/__init__.py": "def parse(): ...\n"}
    project = Project.read(write_files(tmp_path, FILES | ours))
    lab = Lab(sandboxes, project, intact_task(project, ["python"], tmp_path / "-"))
    endless = NUMBERS.replace("numbers.append(start)\n        start -= 1", "pass")
    test = f"{TESTS}test_countdown"
    try:
        jobs = [Job(120, {test: 0.3}, {PATH: endless.encode()}), Job(120, {test: 120})]
        hung, after = await lab.run(jobs)
        copies = await lab.copies()
    finally:
        await lab.aclose()
    assert hung.hung
    assert after.tests[test].passed
    assert list(copies) == ["src/iniconfig/__init__.py"]
    assert "__getitem__" in copies["src/iniconfig/__init__.py"]


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({"calc.py": ""}, [], "has no tests that pytest would find"),
        (FILES | {"pyproject.toml": "["}, [], "repo: pyproject.toml: cannot be parsed"),
        (FILES, ["--methods", "plant,revrt"], "unknown method 'revrt'; did you mean 'revert'"),
        (FILES, ["--pip", "a b"], "--pip a b: should be as in"),
        (FILES, ["--image", "pyton"], "did you mean 'python'"),
        (FILES, ["--set", "train.steps=1"], "train.steps: does not apply to synthesis"),
        (FILES, ["--set", "models.judge.spec=openai:a"], "asks only models.writer"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(tmp_path, files, flags, message):
    repository, out = write_files(tmp_path / "repo", files), tmp_path / "out"
    with pytest.raises(InputError, match=message):
        arguments = ["synth", str(repository), "-o", str(out), *flags]
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert not out.exists()


@pytest.mark.vm
@pytest.mark.slow
def test_requirements_go_into_one_image(tmp_path):
    files = {
        "pyproject.toml": "[project]\nname = 'calc'\ndependencies = ['six']\n",
        "calc.py": "import six\n\ndef total(table):\n    return sum(six.itervalues(table)) + 0\n"
        "\ndef less(a, b):\n    return a - b\n",
        "test_calc.py": "from calc import *\n\ndef test_total():\n    assert total({1: 2}) == 2\n"
        "\ndef test_less():\n    assert less(3, 1) == 2\n",
    }
    repository, out = write_files(tmp_path / "repo", files), tmp_path / "out"
    process = ("--backend", "process")
    result = envfarm("task", "synth", repository, "-o", out, "--count", 2, *process)
    assert result.returncode == 0, result.stderr
    result = envfarm(
        "run", "--tasks", out, "--policy", "oracle", "--out", tmp_path / "run", *process
    )
    assert [row["reward"] for row in read_rows(tmp_path / "run/episodes.jsonl")] == [1, 1]
    assert "booting" not in result.stderr
