from itertools import islice

from envfarm.controller.decisions import ErrorBudget, episode_seed
from envfarm.policy.epochs import shuffled_epochs


def test_each_epoch_has_every_task_once_in_a_seeded_order():
    def order(seed):
        return list(islice(shuffled_epochs(range(20), seed), 40))

    assert sorted(order(0)[:20]) == sorted(order(0)[20:]) == list(range(20))
    assert order(0) == order(0) != order(1)


def test_seeds_differ_by_run_and_by_episode():
    assert len({episode_seed(run, name) for run in (0, 1) for name in "ab"}) == 4


def test_the_error_budget_forgives_a_bad_start_but_not_a_bad_run():
    assert ErrorBudget(0.1, planned=1, episodes=1, errors=1).exceeded
    assert not ErrorBudget(0.1, planned=10_000, episodes=10, errors=10).exceeded
    assert ErrorBudget(0.1, planned=10_000, episodes=11, errors=11).exceeded
    assert not ErrorBudget(0.1, planned=10_000, episodes=1000, errors=100).exceeded
    assert not ErrorBudget(1.0, planned=5, episodes=5, errors=5).exceeded
