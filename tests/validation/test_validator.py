"""Rewards, on real machines: the solution, doing nothing, repeats, judges and the network."""

import asyncio
from itertools import count
from typing import ClassVar

import pytest

from envfarm import Check, Grader, Score
from judge.mock_server import completion, judge_models, prompt_of, serving, verdicts
from support import plugin
from validation.parts import RUN_CHECK, SOLVED, kinds, shell_task, validate

pytestmark = pytest.mark.vm

RUBRIC = {"type": "rubric", "criteria": [{"text": "It is tidy"}]}


class Alternating(Grader):
    """Fails one check of every other solution that it is shown."""

    turns: ClassVar = count()

    async def grade(self, attempt):
        luck = next(self.turns) % 2 if attempt.diff else 0
        checks = [Check(name="steady", value=bool(attempt.diff)), Check(name="moody", value=luck)]
        return Score(value=luck, checks=checks)


async def test_a_sound_task_passes_with_nothing_left_unchecked(sandboxes):
    verdict = await validate(sandboxes, shell_task(), repeats=2)
    assert (verdict.faults, verdict.unchecked) == ([], [])
    assert (verdict.solution, verdict.nothing) == ([1, 1], [0, 0])


async def test_a_wrong_solution_shows_what_the_script_and_the_tests_printed(sandboxes):
    task = shell_task(solution={"solve.sh": "echo cannot patch; exit 3"})
    [fault] = (await validate(sandboxes, task)).faults
    assert fault.kind == "unsolved"
    assert "solve.sh: cannot patch\n[Exit code 3.]" in fault.output
    assert "got -1" in fault.output


async def test_a_task_with_no_solution_still_has_its_other_checks(sandboxes):
    verdict = await validate(sandboxes, shell_task(solution={}, workspace={"add.sh": SOLVED}))
    assert kinds(verdict) == ["no-solution", "free-reward"]
    assert "got 5" in verdict.faults[1].output


async def test_a_flaky_test_is_named_even_if_its_grader_caches(sandboxes):
    grader = {"type": f"{__name__}:Alternating", "cache": True}
    [fault] = (await validate(sandboxes, shell_task(grader), repeats=2)).faults
    assert fault.kind == "flaky" and fault.message.endswith("flaky: moody")


async def test_stopping_early_spares_the_later_repeats(sandboxes):
    task = shell_task(plugin("Fixed", value=0))
    verdict = await validate(sandboxes, task, repeats=5, stop_early=True)
    assert (kinds(verdict), verdict.solution) == (["unsolved"], [0])


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        (shell_task(plugin("Faulty", fault="exit")), "SystemExit"),
        (shell_task(setup=["echo no compiler; false"]), "no compiler"),
    ],
)
async def test_an_error_is_one_fault_with_its_cause(sandboxes, task, cause):
    [fault] = (await validate(sandboxes, task)).faults
    assert fault.kind == "error" and cause in fault.output


async def test_a_grader_that_needs_the_network_is_pointed_out(sandboxes):
    async with await asyncio.start_server(lambda _, out: out.close(), "127.0.0.1") as server:
        port = server.sockets[0].getsockname()[1]
        fetch = f"(exec 3<>/dev/tcp/host.internal/{port}) 2>/dev/null && sh /tests/check.sh"
        grader = {"type": "command", "command": fetch}
        offline = await validate(sandboxes, shell_task(grader))
        online = shell_task(grader, network={"grading": [f"host.internal:{port}"]})
        assert (await validate(sandboxes, online)).passed
    assert kinds(offline) == ["network", "unsolved"]
    assert "network.grading" in offline.faults[0].message
    assert "host.internal" in offline.faults[0].output


async def test_a_script_that_fails_before_it_can_download_is_suspected(sandboxes):
    script = "exit 1\n# pip install a\ncurl http://localhost/\napt-get -y install b\n"
    suspicion, _ = (await validate(sandboxes, shell_task(tests={"check.sh": script}))).faults
    assert (suspicion.kind, suspicion.output) == ("network", "tests/check.sh: apt-get -y install b")


async def test_with_no_judge_the_rest_is_checked_and_the_gap_is_named(sandboxes):
    verdict = await validate(sandboxes, shell_task(RUN_CHECK, RUBRIC), repeats=2)
    assert (verdict.passed, verdict.solution) == (True, [1, 1])
    [gap] = verdict.unchecked
    assert "rubric" in gap and "models.judge.spec" in gap


async def test_a_gate_that_earns_nothing_may_let_an_empty_attempt_through(sandboxes):
    gate = {"type": "diff", "gate": True, "weight": 0, "max_files": 3}
    verdict = await validate(sandboxes, shell_task(gate, RUBRIC))
    assert verdict.passed
    assert any("whether doing nothing scores 0" in gap for gap in verdict.unchecked)


@pytest.mark.parametrize(("likes_the_fix", "expected"), [(True, []), (False, ["unsolved"])])
async def test_a_judge_need_only_prefer_the_solution(
    sandboxes, monkeypatch, likes_the_fix, expected
):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    rubric = {"type": "rubric", "criteria": [{"text": "It adds"}, {"text": "It rhymes"}]}
    async with serving() as server, judge_models(base_url=server.url) as models:
        server.answer = lambda request: completion(
            verdicts(likes_the_fix and "$1 + $2" in prompt_of(request), False)
        )
        verdict = await validate(sandboxes, shell_task(rubric), models, repeats=3)
    assert kinds(verdict) == expected
    assert verdict.notes == [f"with its judge, the solution scores {likes_the_fix / 2:g}"]
    assert len(server.requests) <= 2
