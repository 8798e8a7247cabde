"""Two runs, task by task."""

from random import Random

import pytest

from envfarm.runs.comparison import compare, paired_interval
from runs.rows import row


def test_each_shared_task_counts_once_and_errors_not_at_all():
    ours = [row(1, "a"), row(1, "a"), row(0, "a"), row(None, "a"), row(1, "b"), row(1, "new")]
    theirs = [row(0, "a"), row(1, "b"), row(0, "old"), row(None, "new")]
    result = compare(ours, theirs)
    assert [(p.task, p.reward, p.other_reward, p.episodes) for p in result.pairs] == [
        ("a", pytest.approx(2 / 3), 0, 3),
        ("b", 1, 1, 1),
    ]
    assert result.difference.value == pytest.approx(1 / 3)
    assert (result.only_here, result.only_there) == (["new"], ["old"])


def test_runs_with_no_task_in_common_have_no_difference():
    assert compare([row(task="a")], [row(task="b")]).difference is None
    assert compare([], []).pairs == []


def test_a_task_that_has_changed_is_marked():
    def is_changed(*digests):
        return compare(*([row(task_digest=digest)] for digest in digests)).pairs[0].is_changed

    assert is_changed("1", "2") and not is_changed("1", "1") and not is_changed("1", None)


def test_training_stands_by_its_last_whole_evaluation_or_each_tasks_last_step():
    training = [row(0, "a", 1), row(0.5, "a", 3), row(0.25, "b", 2)]
    steps = [(0, "a"), (0, "b"), (2, "a"), (2, "b"), (4, "a")]
    heldout = [row(step / 10, task, step, phase="heldout") for step, task in steps]
    result = compare(training + heldout, training)
    assert (result.basis, result.other_basis) == (("heldout", 2), ("train", None))
    assert [(p.reward, p.other_reward) for p in result.pairs] == [(0.2, 0.5), (0.2, 0.25)]


def test_a_few_tasks_that_all_improve_prove_nothing_and_many_do():
    assert paired_interval([1.0] * 3).low < 0 < paired_interval([1.0] * 8).low
    same = paired_interval([0.0] * 100)
    assert -0.03 < same.low < 0 < same.high < 0.03


@pytest.mark.parametrize(("tasks", "rollouts"), [(5, 1), (30, 1), (30, 4)])
def test_the_interval_holds_the_true_difference(tasks, rollouts):
    random, trials = Random(0), 300

    def difference():
        ease = random.random() * 0.8
        draws = ((random.random() < ease + 0.2) - (random.random() < ease) for _ in range(rollouts))
        return sum(draws) / rollouts

    intervals = [paired_interval([difference() for _ in range(tasks)]) for _ in range(trials)]
    held = sum(each.low <= 0.2 <= each.high for each in intervals) / trials
    assert 0.93 <= held <= (0.99 if tasks > 5 else 1)
