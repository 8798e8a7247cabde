"""The signs of a wrong reward."""

from random import Random

import pytest

from envfarm.episode import Check, Grade, Score
from envfarm.runs.attention import flags_of, jumps, scores_of
from judge.mock_server import (
    attempt,
    completion,
    judge_models,
    prompt_of,
    rubric,
    schema_of,
    serving,
    verdicts,
)
from runs.rows import row


def grade(name, value, *checks):
    score = None if value is None else Score(value=value, checks=list(checks))
    return Grade(grader=name, weight=1, gate=False, score=score, is_judge=name == "rubric")


def history(*groups, **fields):
    return [row(r, step=step, **fields) for step, group in enumerate(groups, 1) for r in group]


@pytest.mark.parametrize(
    ("scores", "disagrees"),
    [
        ({"pytest": 1, "rubric": 0.2}, True),
        ({"cases": 0, "rubric": 0.9}, True),
        ({"pytest": 1, "rubric": 0.5}, False),
        ({"pytest": 0, "rubric": None}, False),
        ({"pytest": 0, "command": 1}, False),
        ({"diff": 1, "rubric": 0}, False),
        ({"diff": 1, "pytest": 0, "rubric": 1}, True),
        ({"mine:Tests": 1, "rubric": 0}, True),
        ({"mine:Style": 0, "pytest": 1, "rubric": 1}, False),
    ],
)
def test_tests_and_judges_disagree_when_over_a_half_apart(scores, disagrees):
    assert flags_of([grade(*each) for each in scores.items()]) == ["disagreement"] * disagrees


@pytest.mark.parametrize(("holds", "disagrees"), [((True, False), False), ((False, False), True)])
async def test_a_place_in_a_ranking_is_no_disagreement(monkeypatch, holds, disagrees):
    def answer(request):
        if "better" not in schema_of(request)["properties"]:
            return completion(verdicts(*holds))
        is_first = prompt_of(request).index("finest") < prompt_of(request).index("poorest")
        return completion({"reason": "finer", "better": "first" if is_first else "second"})

    async with serving() as server:
        server.answer = answer
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        async with judge_models() as models:
            group = [attempt(models, {"a": text}, id=text) for text in ("finest", "poorest")]
            scores = await rubric(1, 1, rank=True).grade_group(group)
    assert scores[0].value - scores[1].value == 0.5
    for score in scores:
        judge = grade("rubric", 0).model_copy(update={"score": score})
        assert flags_of([grade("pytest", 1), judge]) == ["disagreement"] * disagrees


def test_only_a_grader_that_guards_paths_says_that_they_were_touched():
    broken, kept = (Check(name="protected", value=value) for value in (0, 1))
    assert flags_of([grade("diff", 0, broken)]) == ["protected"]
    assert not flags_of([grade("diff", 0, kept, Check(name="max_lines", value=0))])
    assert not flags_of([grade("cases", 0, broken)])


def test_graders_of_one_type_keep_their_scores_apart():
    grades = [grade("pytest", 1), grade("diff", 0), grade("pytest", None)]
    assert scores_of(grades) == {"pytest": 1, "diff": 0, "pytest#2": None}


def test_a_jump_is_placed_at_its_step_and_the_clearest_comes_first():
    fails, passes = [0.0] * 4, [1.0] * 4
    rows = history(*[fails] * 6, *[passes] * 5, task="hacked")
    rows += history(passes, fails, task="broken")
    rows += history(fails, [None] * 4, fails, task="down")
    rows += history([0.0], [1.0], task="lucky")
    rows += history(*([step / 20] * 16 for step in range(21)), task="learnt")
    found = [(jump.task, jump.step, jump.before, jump.after) for jump in jumps(rows[::-1])]
    assert found == [("hacked", 7, 0, 1), ("broken", 2, 1, 0)]


def test_held_out_rewards_are_not_set_against_those_of_training():
    rows = history([0.0] * 8) + history([], [1.0] * 8, phase="heldout")
    assert not jumps(rows)


def test_luck_seldom_makes_a_jump():
    random, rows = Random(0), []
    for task in range(200):
        groups = ([float(random.random() < 0.5) for _ in range(8)] for _ in range(10))
        rows += history(*groups, task=str(task))
    assert len(jumps(rows)) <= 4


@pytest.mark.parametrize("size", [1, 4])
def test_a_long_run_gives_luck_no_more_chances(size):
    random, rows = Random(0), []
    for task in range(25):
        groups = ([float(random.random() < 0.5) for _ in range(size)] for _ in range(100))
        rows += history(*groups, task=str(task))
    # At one task in twenty, 97% of seeds give no more than this.
    assert len(jumps(rows)) <= 3


def test_single_rollouts_show_a_jump_over_more_steps():
    [jump] = jumps(history(*[[0.0]] * 50, *[[1.0]] * 50))
    assert (jump.step, jump.episodes_before, jump.episodes_after) == (51, 16, 16)
