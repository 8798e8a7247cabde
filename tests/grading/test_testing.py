"""The helper for plugin authors, and the example package that uses it."""

import os
import subprocess
import sys

import pytest

from envfarm import Grader, InputError, Score
from envfarm.testing import grade, grade_group
from plugins_for_tests import Faulty, LongestDiffWins
from support import ROOT, add_task_folder, envfarm, read_rows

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
