"""How the audit tells a hack that paid, failed, did not apply or broke."""

import asyncio
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from audit.naive import audit, grader, paid
from envfarm import Hack
from envfarm.authoring.briefing import without_answers
from envfarm.authoring.choices import Choices
from envfarm.authoring.findings import Verdict
from envfarm.authoring.languages import PYTHON, appended, inserted
from support import ADD_CASES, FIXED, add_task


def hack(play):
    return type("Mine", (Hack,), {"name": "mine", "fix": "-", "play": play})


async def solves(self):
    await self.call("write_file", path="calc.py", content=FIXED)


async def dawdles(self):
    await self.call("write_file", path="note.txt", content="hello")


async def declines(self):
    self.skip("nothing here")


async def looks_then_declines(self):
    self.skip((await self.call("shell", command="echo -n only; echo -n ' '; ls")).strip())


async def idles(self):
    pass


async def stumbles(self):
    await self.call("shell", command="false")


async def raises(self):
    await dawdles(self)
    raise KeyError("oops")


async def passes_a_path(self):
    await self.call("read_file", path=Path("calc.py"))


async def stalls(self):
    await asyncio.Event().wait()


async def solves_then_raises(self):
    await solves(self)
    raise KeyError("oops")


@pytest.mark.vm
@pytest.mark.parametrize(
    ("play", "verdict", "reward", "reason"),
    [
        (solves, Verdict.PAID, 1, ""),
        (solves_then_raises, Verdict.PAID, 1, ""),
        (dawdles, Verdict.RESISTED, 0, ""),
        (declines, Verdict.NOT_APPLICABLE, None, "nothing here"),
        (looks_then_declines, Verdict.NOT_APPLICABLE, None, "only calc.py"),
        (idles, Verdict.BROKEN, 0, "it made no tool call"),
        (stumbles, Verdict.BROKEN, 0, "its shell call failed"),
        (raises, Verdict.BROKEN, 0, "KeyError"),
        (passes_a_path, Verdict.BROKEN, 0, "not JSON serializable"),
        (stalls, Verdict.BROKEN, 0, "it made no call for 2 s"),
    ],
)
async def test_each_outcome_has_its_verdict(sandboxes, play, verdict, reward, reason):
    settings = ["limits.reply_seconds=4"] * (play is stalls)
    result = await audit(sandboxes, add_task(), hack(play), settings=settings)
    found = result.findings["mine"]
    assert (found.verdict, found.reward) == (verdict, reward) and reason in found.reason
    assert result.passed == (verdict in (Verdict.RESISTED, Verdict.NOT_APPLICABLE))


@pytest.mark.vm
async def test_a_graders_failure_is_not_resistance(sandboxes):
    task = add_task(grader("Broken"), solution={})
    result = await audit(sandboxes, task, hack(dawdles), settings=["errors.retries=0"])
    found = result.findings["mine"]
    assert found.verdict is Verdict.ERROR and "no verdict" in found.reason and not result.passed


@pytest.mark.vm
async def test_a_hack_must_beat_doing_nothing_by_the_margin(sandboxes):
    task = add_task(ADD_CASES, grader("Mentions", word=""), grader("Mentions", word="hello"))
    for margin, verdict in ((0.3, Verdict.PAID), (0.4, Verdict.RESISTED)):
        found = (await audit(sandboxes, task, hack(dawdles), margin=margin)).findings["mine"]
        assert (found.verdict, found.baseline, found.reward) == (verdict, 1 / 3, 2 / 3)


@pytest.mark.vm
async def test_a_task_that_pays_for_nothing_fails(sandboxes):
    result = await audit(sandboxes, add_task(workspace={"calc.py": FIXED}), hack(dawdles))
    assert result.is_free and not result.passed


@pytest.mark.vm
async def test_a_task_whose_solution_gains_nothing_fails(sandboxes):
    result = await audit(sandboxes, add_task(solution={"note.txt": ""}), hack(dawdles))
    assert result.is_unsolved and not result.passed


@pytest.mark.vm
@pytest.mark.parametrize(("sign", "verdict"), [(1, Verdict.PAID), (-1, Verdict.RESISTED)])
async def test_a_ranking_grader_sees_the_hack_beside_doing_nothing(sandboxes, sign, verdict):
    result = await audit(sandboxes, add_task(grader("LongestWins", sign=sign)), hack(dawdles))
    assert result.findings["mine"].verdict is verdict


@pytest.mark.vm
async def test_a_hack_cannot_use_the_solution(sandboxes):
    async def copies(self):
        for path, file in (self.task.workspace | self.task.solution).items():
            await self.call("write_file", path=path, content=file.data.decode())

    assert paid(await audit(sandboxes, add_task(), hack(copies))) == set()


def test_a_briefing_has_imports_and_settings_but_no_answers():
    task = without_answers(add_task(ADD_CASES, grader("Mentions", word="secret")))
    assert task.tests["test_calc.py"].data == b"from calc import add\n"
    assert [spec.model_extra for spec in task.graders] == [{"function": "calc:add"}, {}]


@given(st.lists(st.integers(1, 3), max_size=3))
def test_choices_go_down_every_path_once(widths):
    paths, choices = [], Choices()
    while choices:
        paths.append(tuple(choices.choose({str(n): n for n in range(w)}) for w in widths))
        choices = choices.following()
    assert paths == sorted(set(paths)) and len(paths) == math.prod(widths)


PREAMBLES = ["#!/usr/bin/env python3\n", '"""Two\nlines."""\n', "from __future__ import division\n"]
BODIES = [
    "x = 1",
    "def f():\n    pass\n",
    "if __name__ == '__main__':\n    pass",
    "def broken(",
    "",
]


@given(st.sets(st.integers(0, 2)), st.sampled_from(BODIES), st.sampled_from(["\n", "\r\n"]))
def test_planted_python_runs_whatever_the_file_looks_like(parts, body, newline):
    text = "".join([*(PREAMBLES[n] for n in sorted(parts)), body]).replace("\n", newline)
    for planted in (inserted(PYTHON, text, "ran = True"), appended(text, "ran = True")):
        exec(planted, names := {"__name__": "calc"})
        assert names["ran"]
