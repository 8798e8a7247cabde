from collections import Counter
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm.controller.curriculum import Curriculum
from envfarm.policy.epochs import shuffled_epochs

REWARDS = {
    "solved": [1, 1],
    "unsolved": [0, 0],
    "mixed": [0, 1],
    "partial": [0.2, 0.4],
    "lost": [1],
}


def shares(curriculum, rewards, draws=4000):
    taken = Counter()
    for _ in range(draws):
        pick = curriculum.pick()
        curriculum.observe(pick, rewards[pick.number])
        taken[pick.number] += 1
    return [taken[number] / max(taken.values()) for number in range(len(rewards))]


@given(st.lists(st.integers(1, 20), min_size=1, max_size=4), st.integers(1, 60))
def test_each_part_gets_its_weight_from_the_first_step_on(weights, draws):
    curriculum = Curriculum([3] * len(weights), weights, 0.1, seed=0)
    taken = Counter(curriculum.pick().part for _ in range(draws))
    assert all(abs(taken[n] - draws * w / sum(weights)) < 1.5 for n, w in enumerate(weights))


def test_tasks_with_no_gradient_sink_to_the_floor_and_errors_count_for_nothing():
    taken = shares(Curriculum([5], [1], 0.1, seed=0), list(REWARDS.values()))
    assert taken == pytest.approx([0.1, 0.1, 1, 1, 1], abs=0.03)


def test_a_task_that_comes_within_reach_is_sampled_fully_again():
    curriculum = Curriculum([2], [1], 0.1, seed=0)
    assert shares(curriculum, [[0, 0], [0, 1]])[0] < 0.15
    assert shares(curriculum, [[1, 0], [0, 1]])[0] > 0.95


def test_a_floor_of_one_gives_plain_epochs():
    curriculum, numbers = Curriculum([7], [1], 1, seed=3), []
    for _ in range(30):
        curriculum.observe(pick := curriculum.pick(), [1, 1])
        numbers.append(pick.number)
    assert numbers == list(islice(shuffled_epochs(range(7), 3), 30))
