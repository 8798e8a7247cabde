"""The gates' statistics, on simulated evidence whose truth is known."""

from random import Random
from unittest.mock import AsyncMock

import pytest

from envfarm.config.release import ReleaseConfig
from envfarm.release import checks, offline
from envfarm.release.offline import blame, judge
from envfarm.release.trial import ERRORS, FIRST_TOKEN, NEXT_TOKEN, RATINGS, Timing, Trial
from envfarm.runs.rows import EpisodeRow

EVEN = Timing(1.0, 1.0)
LOOSE = {"requests": 40, "raters": 20, "margin": 0.1, "error_margin": 0.3, "tail": 0.8}


def settings(**changes):
    return ReleaseConfig(dir="-", evaluation="-", **LOOSE | changes)


def run_trial(visit, users=400, is_split=True, **changes):
    """Looks after every user, as an impatient operator would."""
    trial, verdict = Trial(settings(**changes), is_split), None
    for user in range(users):
        for by_candidate in (True, False):
            visit(trial, by_candidate, user)
        if (verdict := trial.look() or verdict) and verdict.kind != "open":
            break
    return verdict


def failed(verdict):
    return [check.measure for check in verdict.evidence if check.verdict == "fail"]


def visitors(seed, liking=0.5, failing=0.0, slower=1.0):
    """Each user likes everything or nothing, and says so five times."""
    random = Random(seed)

    def visit(trial, by_candidate, user):
        if by_candidate and random.random() < failing:
            return trial.failed(True, user, "broken")
        seconds = random.lognormvariate(0, 0.5) * (slower if by_candidate else 1)
        trial.answered(by_candidate, user, Timing(seconds, 1.0))
        likes = random.random() < (liking if by_candidate else 0.5)
        for _ in range(5):
            trial.rated(by_candidate, user, likes)
        return None

    return visit


@pytest.mark.heavy
@pytest.mark.parametrize("at_the_limit", [{"liking": 0.4}, {"failing": 0.3}, {"slower": 1.5}])
def test_a_candidate_at_a_limit_is_seldom_passed_or_failed_however_often_one_looks(at_the_limit):
    ends = [run_trial(visitors(seed, **at_the_limit), users=330).kind for seed in range(200)]
    # 2.5% each way, and room for the simulation's own error.
    assert ends.count("pass") <= 9 and ends.count("fail") <= 9


@pytest.mark.parametrize(
    ("truth", "fails_on"),
    [
        ({"liking": 0.8}, []),
        ({"liking": 0.1}, [RATINGS]),
        ({"failing": 0.5, "liking": 1}, [ERRORS]),
        ({"slower": 3}, [FIRST_TOKEN]),
    ],
)
def test_a_clear_difference_is_found(truth, fails_on):
    verdict = run_trial(visitors(0, **truth))
    assert (verdict.kind, failed(verdict)) == ("fail" if fails_on else "pass", fails_on)


def test_a_slow_tail_fails_though_the_median_is_the_same():
    def visit(trial, by_candidate, user):
        trial.answered(by_candidate, user, Timing(1, 9 if by_candidate and user % 5 == 0 else 1))

    assert failed(run_trial(visit, raters=0, tail=0.95, requests=200)) == [NEXT_TOKEN]


def test_too_few_requests_leave_the_tail_open():
    check = checks.tail_latency("time", ([1.0] * 30, [1.0] * 30), 1.5, 0.05, tail=0.95)
    assert (check.verdict, check.high) == ("open", None)


def test_with_no_ratings_a_share_never_passes_unless_they_are_switched_off():
    def visit(trial, by_candidate, user):
        trial.answered(by_candidate, user, EVEN)

    verdict = run_trial(visit)
    assert verdict.kind == "open" and verdict.reason.startswith("still open: ratings (0 of 20);")
    assert verdict.reason.endswith("set release.raters = 0")
    assert run_trial(visit, raters=0).kind == run_trial(visit, is_split=False).kind == "pass"


def test_answers_of_one_token_need_no_time_per_later_token():
    def visit(trial, by_candidate, user):
        trial.answered(by_candidate, user, Timing(1.0, None))

    assert run_trial(visit, raters=0).kind == "pass"


def test_one_busy_user_decides_nothing():
    def visit(trial, by_candidate, _):
        trial.answered(by_candidate, 7, Timing(9 if by_candidate else 1, 1))
        trial.rated(by_candidate, 7, not by_candidate)

    trial = Trial(settings(), is_split=True)
    for by_candidate in [True, False] * 400:
        visit(trial, by_candidate, 7)
    assert trial.look() is None and "needs 20 users, and one has had 1" in trial.wanted()


def test_a_run_of_failures_ends_a_trial_before_its_first_look():
    verdict = run_trial(visitors(0, failing=1), requests=1000)
    assert (verdict.kind, verdict.reason) == ("fail", "it failed 10 requests in a row: broken")


def test_an_outage_of_both_models_is_not_the_candidates_fault():
    def visit(trial, by_candidate, user):
        trial.failed(by_candidate, user, "the device is full")

    assert run_trial(visit).kind == "open"


def rows(*outcomes, seconds=1):
    """A reward for each task, or the message of its error."""
    fixed = {"training_reward": None, "phase": "eval", "step": None, "stop": None}
    fixed |= {"seconds": {"model": seconds}}
    fixed |= {"id": "", "group": "", "turns": 1, "sampled_tokens": 1, "retries": 0}
    ends = (
        {"status": "error", "reward": None, "error": each}
        if isinstance(each, str)
        else {"status": "finished", "reward": each, "error": None}
        for each in outcomes
    )
    return [EpisodeRow(task=f"{task}", **end, **fixed) for task, end in enumerate(ends)]


NAN = "the hf sampler failed: FloatingPointError: the model's logits are not finite"


@pytest.mark.parametrize(
    ("ours", "kind", "tasks"),
    [
        ([1] * 60, "pass", 60),
        ([1] * 5, "undecided", 5),
        ([1] * 30 + [0] * 30, "fail", 60),
        ([1] * 30 + ["the VMM was killed"] * 30, "pass", 30),
        ([1] * 30 + [f"grader g: it wrote \0{NAN}"] * 30, "pass", 30),
        ([1] * 30 + [NAN] * 30, "fail", 30),
        (["the VMM was killed"] * 60, "undecided", 0),
    ],
)
def test_held_out_errors_are_never_zeros_and_count_only_if_they_are_the_models(ours, kind, tasks):
    verdict = judge(rows(*ours), rows(*[1] * len(ours)), settings())
    assert (verdict.kind, verdict.evidence[0].samples if tasks else 0) == (kind, tasks)


@pytest.mark.parametrize(("tasks", "errors"), [(60, "noted"), (200, "pass")])
def test_held_out_errors_and_latency_are_always_shown(tasks, errors):
    sides = rows(*[1] * tasks, seconds=3), rows(*[1] * tasks)
    verdict = judge(*sides, settings(error_margin=0.02))
    _, error_rate, pace = verdict.evidence
    assert (verdict.kind, error_rate.verdict, pace.verdict) == ("pass", errors, "noted")
    assert pace.low == pytest.approx(3)


async def test_a_quoted_message_does_not_have_an_evaluation_run_again(tmp_path, monkeypatch):
    error = "grader g: it wrote 'cannot be resumed'"
    monkeypatch.setattr(offline, "_envfarm", run := AsyncMock(return_value=error))
    assert await offline.Evaluation(tmp_path, "hf:m", settings(), "").complete() == error
    assert run.await_count == 1


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        (NAN, "fail"),
        ("cannot load model /r/model: header too large", "fail"),
        ("cannot load model /r/model: CUDA out of memory.", "stalled"),
        ("the hf sampler failed: OutOfMemoryError: tried to allocate 2 GiB", "stalled"),
        (f"grader rubric: model 'judge': {NAN}", "stalled"),
        ("no backend works on this host", "stalled"),
    ],
)
def test_a_shortage_or_another_part_is_not_blamed_on_the_model(message, kind):
    assert blame(message, "hf:/r/model").kind == kind
