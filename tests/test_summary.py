from itertools import combinations
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm.cli.report import render
from envfarm.config import RunConfig
from envfarm.episode import Episode, Group, Status
from envfarm.runs.rows import Phase
from envfarm.runs.summary import pass_at_k, summarise, wilson
from envfarm.runs.writer import RunWriter
from support import add_task


@given(st.lists(st.sampled_from([0, 0.5, 1]), min_size=3, max_size=8), st.integers(1, 3))
def test_pass_at_k_is_the_share_of_draws_that_hold_a_pass(rewards, k):
    draws = [max(draw) == 1 for draw in combinations(rewards, k)]
    assert pass_at_k(rewards, k) == pytest.approx(fmean(draws))


@given(st.integers(0, 40), st.integers(1, 40))
def test_the_intervals_ends_are_where_the_score_test_just_rejects(passes, failures):
    count, estimate = passes + failures, wilson([1] * passes + [0] * failures)
    for end in (estimate.low, estimate.high):
        gap = (estimate.value - end) ** 2
        assert gap == pytest.approx(1.959964**2 * end * (1 - end) / count, abs=1e-6)


def test_errors_are_listed_and_count_in_no_rate(tmp_path):
    writer = RunWriter(tmp_path, RunConfig(tasks="-", policy="-"))
    episodes = [
        Episode(id="a", task="add", status=Status.FINISHED, reward=1, seconds={"tools": 3}),
        Episode(id="b", task="add", status=Status.TRUNCATED, reward=0, seconds={"grading": 1}),
        Episode(id="c", task="add", status=Status.ERROR, error="lost \x1b[2J\nit"),
    ]
    writer.add_group(add_task(), Group(id="g", task="add", episodes=episodes), Phase.EVAL, None)
    assert render(summarise(tmp_path), seconds=61).splitlines() == [
        "3 episodes in 1:01: 1 finished, 1 truncated, 1 error",
        r"  1 x lost \x1b[2J\nit",
        "Episode time, waits included: tools 75%, grading 25%",
        "",
        "Evaluation (2 episodes, 1 task)",
        "  mean reward  0.500",
        "  pass rate    0.500  (95% interval 0.055 to 0.945)",
        "  pass@2       1.000  (95% interval 0.207 to 1.000)",
    ]
