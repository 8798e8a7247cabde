"""What is sent, and when."""

import json
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envfarm.runs.rows import EpisodeRow
from envfarm.tracking.points import Feed


def episode(step, task, reward, phase="heldout"):
    blank = {"training_reward": None, "stop": None, "error": None, "seconds": {}}
    counts = {"turns": 1, "sampled_tokens": 1, "retries": 0}
    status = "error" if reward is None else "finished"
    names = {"id": task, "task": task, "group": task, "phase": phase, "step": step}
    row = EpisodeRow(**blank, **counts, **names, status=status, reward=reward)
    return "episodes.jsonl", row.model_dump_json() + "\n"


def step(number, **metrics):
    return "metrics.jsonl", json.dumps({"step": number, "reward_mean": 0.5} | metrics) + "\n"


def set_status(run, status):
    (run / "run.json").write_text(json.dumps({"format": 1, "config": {}, "status": status}))


def append(run, *rows):
    for name, text in rows:
        with (run / name).open("a") as file:
            file.write(text)


def begin(run):
    set_status(run, "running")
    append(run, ("episodes.jsonl", ""), ("metrics.jsonl", ""))
    return closing(Feed(run, 0))


@pytest.fixture
def feed(tmp_path):
    with begin(tmp_path) as feed:
        yield feed


def rewards(points):
    return [(point.phase, point.step, point.values.get("reward_mean")) for point in points]


def test_only_numbers_are_sent(tmp_path, feed):
    append(tmp_path, step(1, reward_mean=None, bottleneck="farm", episodes=3))
    assert [point.metrics for point in feed.read()] == [{"train/episodes": 3}]


def test_an_evaluation_is_sent_once_it_is_finished_and_errors_are_no_zeros(tmp_path, feed):
    append(tmp_path, episode(None, "heldout", 1, "eval"), episode(None, "b", None, "eval"))
    set_status(tmp_path, "interrupted")
    assert not list(feed.read())
    set_status(tmp_path, "finished")
    [point] = feed.read()
    rate = {"pass_at_1": 1, "pass_at_1_low": pytest.approx(0.2065, abs=1e-4), "pass_at_1_high": 1}
    assert point == ("eval", 0, {"episodes": 1, "errors": 1, "reward_mean": 1} | rate)
    assert not list(feed.read())


def test_errors_that_a_resume_withdraws_are_not_sent(tmp_path, feed):
    kept = [episode(0, "a", 1), episode(0, "b", 1), episode(1, "a", 1)]
    append(tmp_path, *kept, step(1), episode(1, "b", None))
    set_status(tmp_path, "failed")
    assert rewards(feed.read()) == [("heldout", 0, 1), ("train", 1, 0.5)]
    (tmp_path / "episodes.jsonl").unlink()
    append(tmp_path, *kept, episode(1, "b", 0), step(2))
    assert rewards(feed.read()) == [("heldout", 1, 0.5), ("train", 2, 0.5)]


def test_a_part_of_an_evaluation_waits_while_steps_are_taken_again(tmp_path, feed):
    append(tmp_path, episode(0, "a", 1), episode(0, "b", 1), episode(1, "a", 1), step(1), step(2))
    assert rewards(feed.read()) == [("heldout", 0, 1), ("train", 1, 0.5)]
    append(tmp_path, episode(1, "b", 0))
    assert rewards(feed.read()) == [("heldout", 1, 0.5), ("train", 2, 0.5)]


RUN = [
    *(episode(0, "a", 0), episode(1, "t", 1, "train"), episode(0, "b", 0), step(1), step(2)),
    *(episode(2, "a", 1), episode(2, "b", 0), step(3), episode(3, "a", 1), episode(3, "b", 1)),
]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.floats(0, 1), st.booleans()), min_size=len(RUN), max_size=len(RUN)))
def test_each_point_comes_once_wherever_reads_and_restarts_fall(tmp_path_factory, cuts):
    run, points = tmp_path_factory.mktemp("run"), []
    feed = begin(run).thing
    for (name, text), (share, restarts) in zip(RUN, cuts, strict=True):
        append(run, (name, text[: (cut := int(share * len(text)))]))
        points += feed.read()
        if restarts:
            feed.close()
            feed = Feed(run, points[-1].position + 1 if points else 0)
        append(run, (name, text[cut:]))
    set_status(run, "finished")
    points += feed.read()
    feed.close()
    assert rewards(points) == [
        *(("heldout", 0, 0), ("train", 1, 0.5), ("train", 2, 0.5)),
        *(("heldout", 2, 0.5), ("train", 3, 0.5), ("heldout", 3, 1)),
    ]
