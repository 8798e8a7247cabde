"""The rules of grading that need no VM."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm import InputError, Score
from envfarm.episode import Episode, Grade, Status
from envfarm.grading.loading import graders_of
from envfarm.grading.reward import reward
from envfarm.grading.score_cache import ScoreCache
from envfarm_graders.cases import same_value
from support import ADD_CASES, add_task


def grade(value, weight=1.0, gate=False):
    return Grade(grader="g", weight=weight, gate=gate, score=Score(value=value))


def test_the_reward_is_the_weighted_mean_and_a_failed_gate_zeroes_it():
    assert reward([grade(1, weight=3), grade(0)]) == 0.75
    assert reward([grade(1, weight=0, gate=True), grade(0.5)]) == 0.5
    assert reward([grade(0.99, gate=True), grade(1)]) == 0


@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=8))
def test_perfect_scores_make_exactly_1(weights):
    assert reward([grade(1, weight) for weight in weights]) == 1


@pytest.mark.parametrize("value", [-0.1, 1.1, float("nan")])
def test_a_score_is_between_0_and_1(value):
    with pytest.raises(ValueError):
        Score(value=value)


def test_an_error_cannot_carry_a_reward():
    with pytest.raises(ValueError, match="has no reward"):
        Episode(id="e", task="t", status=Status.ERROR, reward=0)


def test_plain_values_compare_strictly():
    assert same_value([1.0, {"a": None}], [1, {"a": None}])
    assert not same_value([1], [True]) and not same_value({"a": 0}, {"a": False})
    assert not same_value([1], [1, 2]) and not same_value({}, {"a": None})


async def test_the_cache_shares_one_grading_and_keeps_no_error_or_timeout():
    cache = ScoreCache(capacity=1)
    verdicts = [
        OSError(),
        Score(value=0, timed_out=True),
        Score(value=1),
        Score(value=0.5),
        Score(value=0),
    ]

    async def next_verdict():
        await asyncio.sleep(0)
        if isinstance(verdict := verdicts.pop(0), Exception):
            raise verdict
        return verdict

    error, *scores = await asyncio.gather(
        *(cache.get("same", next_verdict) for _ in range(4)), return_exceptions=True
    )
    assert isinstance(error, OSError)
    assert [(score.value, reused) for score, reused in scores] == [
        (0, False),
        (1, False),
        (1, True),
    ]
    await cache.get("other", next_verdict)
    assert await cache.get("same", next_verdict) == (Score(value=0), False)


@pytest.mark.parametrize(
    ("grader", "message"),
    [
        ({"type": "pytets"}, "graders[0].type: unknown grader 'pytets'; did you mean 'pytest'?"),
        (
            {"type": "pytest", "timout": 1},
            "graders[0].timout: unknown key; did you mean 'timeout'?",
        ),
        ({"type": "pytest"}, "graders[0]: tests/ has no test_*.py file"),
        ({"type": "json:loads"}, "not a subclass of envfarm.Grader"),
        ({"type": "nowhere:Thing"}, "cannot import nowhere"),
        (ADD_CASES | {"weight": 0}, "at least one needs a weight above 0"),
        (ADD_CASES | {"timeout": True}, "graders[0].timeout: should be a valid number"),
        (ADD_CASES | {"cases": [{"expect": "x" * 3000}] * 1000}, "the answers are over 1 MiB"),
        (ADD_CASES | {"cases": [{"args": ["x" * 3000], "expect": 1}] * 2000}, "inputs are over"),
        (ADD_CASES | {"command": "x"}, "either `function` or `command`"),
        (
            ADD_CASES | {"cases": [{"expected": 1}]},
            "cases[0].expected: unknown key; did you mean 'expect'?",
        ),
        (ADD_CASES | {"cases": [{"expect": 1, "stdin": ""}]}, "stdin does not apply to a function"),
    ],
)
def test_a_bad_grader_is_refused_by_key(grader, message):
    with pytest.raises(InputError) as refusal:
        graders_of(add_task(grader, tests={}))
    assert message in str(refusal.value)
