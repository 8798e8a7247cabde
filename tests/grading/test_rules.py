"""The rules of grading that need no VM."""

import asyncio
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envfarm import InputError, Score
from envfarm.config import LengthPenalty
from envfarm.episode import Episode, Grade, Status, ToolCall, Turn
from envfarm.files import File
from envfarm.grading.links import without_links_to_tests
from envfarm.grading.loading import graders_of
from envfarm.grading.reward import length_penalty, reward
from envfarm.grading.score_cache import ScoreCache
from support import ADD_CASES, add_task, plugin

COMMAND = {"type": "command", "command": "true"}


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
        (ADD_CASES | {"weight": 1e308}, "graders[0].weight: should be less than or equal to"),
        (ADD_CASES | {"timeout": True}, "graders[0].timeout: should be a valid number"),
        ({"type": "pytest", "fail_to_pass": ["test_a.py::t"]}, "tests/ has no 'test_a.py'"),
        ({"type": "pytest", "fail_to_pass": ["a"], "pass_to_pass": ["a"]}, "'a' is in both"),
        ({"type": "pytest", "pass_to_pass": ["a"], "partial": True}, "fail_to_pass, which is"),
        ({"type": "command", "command": " "}, "command: should be a shell command"),
        (COMMAND | {"junit": "a", "reward_file": "b"}, "not both"),
        (COMMAND | {"reward_file": "."}, "reward_file: should be the path of a file"),
        (COMMAND | {"fail_to_pass": ["a"]}, "need `junit`"),
        (COMMAND | {"junit": "a", "partial": True}, "partial: needs fail_to_pass"),
        ({"type": "diff"}, "give `protected`"),
        ({"type": "diff", "protected": ["#a"]}, "'#a' matches no path"),
        ({"type": "diff", "protected": ["../a"]}, "matches no path"),
        ({"type": "diff", "protected": ["!a.py"]}, "only makes an exception"),
        ({"type": "diff", "protected": ["[z-a]"]}, "is not a valid pattern"),
        ({"type": "diff", "protected": ["a\\"]}, "protected"),
        (plugin("LongestDiffWins", cache=True), "depends on the group cannot be cached"),
    ],
)
def test_a_bad_grader_is_refused_by_key(grader, message):
    with pytest.raises(InputError) as refusal:
        graders_of(add_task(grader, tests={}))
    assert message in str(refusal.value)


def test_a_machine_that_is_carried_cannot_be_cached():
    with pytest.raises(InputError, match='cache: needs carry = "files"'):
        graders_of(add_task(ADD_CASES | {"cache": True}, carry="disk"))


def penalty(tokens, k, q):
    settings = LengthPenalty(per_token=1e-3, per_tool_call=0.0, per_turn=0.0, k=k, q=q)
    return length_penalty([Turn(sampled_tokens=tokens)], settings)


@given(st.integers(0, 10**5), st.floats(0.01, 100), st.floats(0, 5))
def test_the_length_penalty_follows_its_formula_and_is_concave(tokens, k, q):
    x, here = tokens * 1e-3, penalty(tokens, k, q)
    if abs(q - 1) > 1e-3:
        assert here == pytest.approx(((1 + k * x) ** (1 - q) - 1) / (k * (1 - q)))
    later, last = penalty(tokens + 100, k, q), penalty(tokens + 200, k, q)
    assert -1e-9 <= last - later <= later - here + 1e-9


def test_the_length_penalty_counts_tokens_calls_and_turns_and_is_smooth_at_q_1():
    call = ToolCall(tool="shell", args={}, output="")
    turns = [Turn(sampled_tokens=5, tool_calls=[call] * 3), Turn(sampled_tokens=2)]
    linear = LengthPenalty(per_token=0.001, per_tool_call=0.01, per_turn=0.1, q=0.0)
    assert length_penalty(turns, linear) == pytest.approx(0.237)
    assert penalty(900, 2.0, 1.0) == pytest.approx(penalty(900, 2.0, 1 - 1e-13), rel=1e-9)


PATH_PARTS = st.sampled_from(["", ".", "..", "a", "b", "tests", "workspace", "usr"])


@given(st.dictionaries(st.sampled_from(["a", "b", "usr/a"]), st.lists(PATH_PARTS, max_size=5)))
@settings(max_examples=500)
def test_no_chain_of_the_links_that_are_kept_reaches_the_hidden_tests(targets):
    """Compares with the kernel's own lookup, in a folder that stands for the guest's root."""
    links = {p: File(kind="symlink", data="/".join(t).encode() or b".") for p, t in targets.items()}
    kept = {
        path: file.data.decode() for path, file in without_links_to_tests(links).items() if file
    }
    with tempfile.TemporaryDirectory() as name:
        root = Path(name).resolve()
        for folder in ("tests", "usr", "workspace/usr"):
            (root / folder).mkdir(parents=True)
        for path, target in kept.items():
            (root / "workspace" / path).symlink_to(
                f"{root}{target}" if target[0] == "/" else target
            )
        for path in kept:
            place = Path(os.path.realpath(root / "workspace" / path))
            assert place != root and not place.is_relative_to(root / "tests")


@pytest.mark.parametrize(
    ("target", "is_kept"),
    [
        *((t, True) for t in ("../lib/x", "./x", "/usr/bin/python3", "/dev/null", "../tests/a")),
        *((t, False) for t in ("../../tests", "//tests/a", "/", "/proc/self/root", "/dev/fd/3")),
    ],
)
def test_ordinary_links_are_kept(target, is_kept):
    link = File(kind="symlink", data=target.encode())
    assert without_links_to_tests({"bin/x": link}) == {"bin/x": link if is_kept else None}
