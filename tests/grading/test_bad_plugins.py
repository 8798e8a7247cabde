"""A plugin that cannot work is refused when its task is loaded."""

import sys
from functools import wraps

import pytest

from envfarm import Grader, InputError, Score
from envfarm.grading.loading import check_graders
from envfarm.policy.models import Models
from envfarm.testing import grade
from support import add_task, add_task_folder, envfarm


async def passes(self, attempt):
    return Score(value=1)


async def all_pass(self, attempts):
    return [Score(value=1) for _ in attempts]


def grader_with(**members):
    return type(Grader)("Plugin", (Grader,), {"__module__": __name__, **members})


@pytest.fixture
def load(monkeypatch):
    def load(kind):
        monkeypatch.setitem(globals(), "Plugin", kind)
        check_graders(add_task({"type": f"{__name__}:Plugin"}), Models({}))

    return load


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"required_models": lambda self: {}["x"]}, "required_models raised KeyError: 'x' (test_"),
        ({"required_models": lambda self: sys.exit()}, "required_models raised SystemExit"),
        ({"required_models": lambda self: None}, "should return a list of names (got None)"),
        ({"required_models": lambda self: "judge"}, "should return a list of names (got 'judge')"),
        ({"required_models": lambda self: [[]]}, "should return a list of names"),
        ({"compares_attempts": lambda self: self.nope}, "compares_attempts raised AttributeError"),
        ({"compares_attempts": lambda self: None}, "should return True or False (got None)"),
        ({"check": lambda self, task: sys.exit(0)}, "SystemExit: 0 (test_bad_plugins.py:"),
        ({"check": passes}, "Plugin.check should be a plain `def`"),
        ({"grade": lambda self, attempt: None}, "Plugin.grade should be an `async def`"),
        ({"grade_group": lambda self, attempts: []}, "grade_group should be an `async def`"),
        ({"grade": Grader.grade}, "Plugin should define `async def grade`"),
        ({"__annotations__": {"weight": float}, "weight": 1e308}, ".weight: should be less than"),
    ],
)
def test_a_bad_plugin_is_refused_by_key(load, members, message):
    with pytest.raises(InputError, match=r"^graders\[0\].*\Z") as refusal:
        load(grader_with(**{"grade": passes} | members))
    assert message in str(refusal.value)


def test_grade_may_be_decorated(load):
    load(grader_with(grade=wraps(passes)(lambda *arguments: passes(*arguments))))


@pytest.mark.parametrize("compares", [True, False])
def test_grade_group_is_enough(load, compares):
    load(kind := grader_with(grade_group=all_pass, compares_attempts=lambda self: compares))
    assert grade(kind(), {}).value == 1


def test_a_check_that_exits_is_bad_input_to_a_run(tmp_path):
    (tmp_path / "exits.py").write_text(
        "import envfarm\n"
        "class Exits(envfarm.Grader):\n"
        "    def check(self, task): raise SystemExit(0)\n"
        "    async def grade(self, attempt): ...\n"
    )
    task = add_task_folder(tmp_path / "add", '[[graders]]\ntype = "../exits.py:Exits"\n')
    result = envfarm("run", "--tasks", task, "--policy", "noop", "--out", tmp_path / "out")
    [line] = result.stderr.splitlines()
    assert result.returncode == 2 and "task.toml: graders[0]: SystemExit: 0 (exits.py:3)" in line
