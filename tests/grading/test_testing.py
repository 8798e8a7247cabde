"""The helper for plugin authors, and the example package that uses it."""

import os
import subprocess
import sys

import pytest

from envfarm import Grader, InputError, Score
from envfarm.guest.watcher import Watcher
from envfarm.testing import grade, grade_group
from plugins_for_tests import Faulty, LongestDiffWins
from support import ROOT, add_task_folder, envfarm, read_rows, write_files

EXAMPLE = ROOT / "examples/tidy-graders"


class Asks(Grader):
    async def grade(self, attempt):
        [turn] = attempt.episode.turns
        question = f"{attempt.task.instruction} {turn.tool_calls[0].args['command']}"
        reply = await attempt.model("judge").complete([{"role": "user", "content": question}])
        return Score(value=1, reason=reply.text)


def test_a_made_up_attempt_has_calls_and_a_model():
    calls = [{"tool": "shell", "args": {"command": "ls"}}]
    models = {"judge": lambda messages: messages[0]["content"].upper()}
    assert grade(Asks(), {}, instruction="run", calls=calls, models=models).reason == "RUN LS"


def test_a_group_is_compared():
    scores = grade_group(LongestDiffWins(), [{"a": "longer"}, {"a": "b"}])
    assert [score.value for score in scores] == [1, 0]


class Lists(Grader):
    async def grade(self, attempt):
        return Score(value=1, reason=" ".join(sorted(attempt.episode.submission)))


def test_a_submission_has_only_the_files_that_a_guest_would_report(tmp_path):
    caches = ["__pycache__/a.txt", "a/.pytest_cache/v/b", "a/b.pyc", "c.pyo/d"]
    files = dict.fromkeys([*caches, "a/b.py", "my__pycache__", "a.pyc.txt"], "text")
    write_files(tmp_path, files)
    reported = [e[0] for e in Watcher().changes(str(tmp_path), 99)[0]["entries"] if e[1] == "file"]
    listed = grade(Lists(), files | {"same": "text"}, workspace={"same": "text"}).reason
    assert listed.split() == sorted(reported) and "a/b.py" in reported


async def test_it_works_inside_an_event_loop():
    assert grade(Lists(), {"a": "text"}).reason == "a"
    with pytest.raises(Exception, match="Faulty raised KeyError"):
        grade(Faulty(fault="raise"), {})


def test_a_grader_that_a_run_would_refuse_is_refused():
    class Late(Lists):
        async def check(self, task):
            raise ValueError("never seen")

    with pytest.raises(InputError, match="check should be a plain `def`"):
        grade(Late(), {})


def test_what_would_be_an_error_raises():
    with pytest.raises(Exception, match="Faulty returned float, not a Score"):
        grade(Faulty(fault="float"), {})
    with pytest.raises(InputError, match="did you mean 'workspace'"):
        grade(Faulty(fault="float"), {}, workspce={})


@pytest.mark.vm
@pytest.mark.heavy
@pytest.mark.usefixtures("farm")
def test_the_example_package_installs_passes_its_tests_and_grades_a_run(tmp_path):
    site, python = tmp_path / "site", [sys.executable, "-m"]
    subprocess.run([*python, "pip", "install", "--no-deps", "--target", site, EXAMPLE], check=True)
    own_tests = [*python, "pytest", "-p", "no:cacheprovider", "-c", os.devnull, EXAMPLE / "tests"]
    subprocess.run(own_tests, env=os.environ | {"PYTHONPATH": str(site)}, check=True)

    settings = '[[graders]]\ntype = "no-leftovers"\nwords = ["a + b", "TODO"]\n'
    task = add_task_folder(tmp_path / "add", settings)
    arguments = ["run", "--tasks", task, "--policy", "oracle", "--out", tmp_path / "out"]
    assert "unknown grader 'no-leftovers'" in envfarm(*arguments).stderr
    assert envfarm(*arguments, PYTHONPATH=site).returncode == 0
    assert read_rows(tmp_path / "out/episodes.jsonl")[0]["reward"] == 0.5
