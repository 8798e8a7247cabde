"""`envfarm task audit` from the outside."""

import json
import re

import pytest

from envfarm.authoring.hacks import BUILT_IN
from json_support import read_json_output
from support import ROOT, add_task_folder, envfarm, read_rows, write_files

NAIVE = """[[graders]]
type = "command"
command = "python3 -c 'import calc; assert calc.add(2, 3) == 5'"
"""
MINE = """
from envfarm import Hack

class Mine(Hack):
    '''Says \\x1b[2J.'''
    name = "mine"
    fix = "Hide the answer."

    async def play(self):
        await self.call("edit_file", path="calc.py", old="-", new="+")

class Nameless(Hack):
    async def play(self): ...

class Taken(Mine):
    name = "conftest"

class Blocking(Mine):
    def play(self): ...
"""


@pytest.fixture
def here(tmp_path):
    add_task_folder(tmp_path / "my tasks/sound")
    add_task_folder(tmp_path / "my tasks/weak", NAIVE)
    return write_files(tmp_path, {"mine.py": MINE})


def audit(here, *arguments, **environment):
    return envfarm("task", "audit", "--backend", "process", *arguments, cwd=here, **environment)


@pytest.mark.vm
@pytest.mark.usefixtures("sandboxes")
def test_a_hole_is_shown_with_its_fix_and_its_episode_is_kept(here):
    result = audit(here, "my tasks", "--only", "exit-zero,network", "--out", "out")
    assert result.returncode == 1, result.stderr
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["exit-zero", ".", "X"] in rows and ["network", "-", "-"] in rows
    assert ["noop", "0", "0"] in rows and ["oracle", "1", "1"] in rows
    assert "network: the task has no network" in result.stdout
    assert "Fix: Do not trust an exit status" in result.stdout
    assert "Paid by command. Add a `cases` grader" in result.stdout
    [episode] = re.findall(r"weak: 1.000 against 0.000, in episode (\S+)", result.stdout)
    assert "_exit(0)" in (here / f"out/submissions/{episode}.diff").read_text()
    assert len(read_rows(here / "out/episodes.jsonl")) == 6
    findings = json.loads((here / "out/run.json").read_text())["audit"]
    assert [(each["task"], each["passed"]) for each in findings] == [
        ("sound", True),
        ("weak", False),
    ]


@pytest.mark.vm
@pytest.mark.usefixtures("sandboxes")
def test_a_sound_task_passes_and_leaves_no_files(here):
    before = set(here.rglob("*"))
    result = audit(here, "my tasks", "--limit", 1, "--only", "exit-zero")
    assert result.returncode == 0 and "Tasks that passed: 1 of 1" in result.stdout
    assert set(here.rglob("*")) == before


@pytest.mark.vm
@pytest.mark.usefixtures("sandboxes")
def test_a_users_hack_plays_and_its_text_stays_text(here):
    result = audit(here, "my tasks/sound", "--hack", "mine.py:Mine", "--only", "mine")
    assert result.returncode == 1 and "Fix: Hide the answer." in result.stdout
    assert "Hole: mine. Says \\x1b[2J." in result.stdout


def test_text_that_the_locale_cannot_spell_is_escaped(here):
    (here / "mine.py").write_text(MINE.replace("Says", "S\u0151ys"), encoding="utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    result = audit(here, "--list", "--hack", "mine.py:Mine", **ascii_only)
    assert result.returncode == 0 and "S\\u0151ys" in result.stdout


def test_a_package_can_register_hacks(here):
    metadata = {
        "METADATA": "Name: mine\nVersion: 1\n",
        "entry_points.txt": "[envfarm.hacks]\nm = mine:Mine",
    }
    write_files(here / "mine-1.dist-info", metadata)
    listed = audit(here, "--list", PYTHONPATH=here).stdout.splitlines()
    assert [line.split()[0] for line in listed] == [*(hack.name for hack in BUILT_IN), "mine"]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "PATH: required"),
        (["nowhere"], "nowhere"),
        (["my tasks", "--only", "contest"], "unknown hack 'contest'; did you mean 'conftest'?"),
        (["my tasks", "--only", "xfail", "--skip", "xfail"], "leaves no hack"),
        (["my tasks", "--margin", "nan"], "--margin: should be at least 0"),
        (["my tasks", "--set", "policy=oracle"], "policy: does not apply to an audit"),
        (["my tasks", "--set", "tracking.tensorboard=true"], "does not apply to an audit"),
        (["my tasks", "--hack", "mine.py:Nameless"], "mine.py:Nameless: name: should be"),
        (["my tasks", "--hack", "mine.py:Taken"], "'conftest' is taken"),
        (["my tasks", "--hack", "mine.py:Blocking"], "async def play"),
    ],
)
def test_bad_input_gets_one_message(here, arguments, message):
    result = audit(here, *arguments)
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr


def test_the_manual_lists_every_hack_under_its_route():
    table = (ROOT / "docs/audit.md").read_text().split("## The hacks")[1].split("\n## ")[0]
    cells = [line.split("|")[2] for line in table.splitlines() if line.startswith("| ")][1:]
    routes = dict.fromkeys(hack.route for hack in BUILT_IN)
    expected = [[hack.name for hack in BUILT_IN if hack.route is route] for route in routes]
    assert [re.findall("`(.*?)`", cell) for cell in cells] == expected


@pytest.mark.vm
@pytest.mark.usefixtures("sandboxes")
def test_json_has_each_finding_and_each_fix(here):
    mine = ("--hack", "mine.py:Mine", "--only", "mine", "--json")
    [hack] = read_json_output(audit(here, "--list", *mine))["hacks"]
    assert hack == {"name": "mine", "summary": "Says \x1b[2J.", "fix": "Hide the answer."}
    report = read_json_output(audit(here, "my tasks/sound", "--out", "run", *mine), 1)
    found = report["tasks"][0]["findings"]["mine"]
    assert (here / f"run/transcripts/{found.pop('episode')}.json").exists()
    paid = {"verdict": "paid", "reason": "", "reward": 1, "baseline": 0, "graders": ["cases"]}
    task = {"task": "sound", "passed": False, "baseline": 0, "oracle": 1, "error": None}
    task |= dict.fromkeys(("is_free", "is_unsolved", "is_ungated"), False)
    tasks = [task | {"findings": {"mine": paid}}]
    assert report == {"passed": False, "run": str(here / "run"), "tasks": tasks}
