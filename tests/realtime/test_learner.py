"""What the learner trains on and goes on from. `counting.py` stands for the trainer."""

import asyncio
import subprocess
import sys
import time
from contextlib import closing
from itertools import chain, repeat
from random import Random
from statistics import fmean

import pytest

from envfarm.config.realtime import RealtimeConfig
from envfarm.errors import InputError, TrainerError
from envfarm.realtime import learner
from envfarm.realtime.learner import learn
from envfarm.realtime.selection import select
from envfarm.runs.handover import hand_over, standing
from envfarm.serving.feedback_log import Entry, FeedbackLog
from realtime.counting import Counting, Site, save
from realtime.rig import noise
from serving.scripted import until
from support import ROOT


async def test_each_update_goes_on_from_the_model_that_is_served(tmp_path):
    site = Site(tmp_path, every_seconds=0.01)
    learning = asyncio.create_task(learn(site.config))

    async def update(*tokens, model="base"):
        before = len(site.candidates())
        site.record(*tokens, model=model)
        await until(lambda: learning.done() or len(site.candidates()) > before)
        return site.candidates()[before]

    assert await update(1, 2, model=str(tmp_path / "base")) == [1, 2]
    with pytest.raises(InputError, match="another process"):
        await learn(site.config, once=True)
    first = site.decide("promoted")
    assert await update(3, 4) == [1, 2, 3, 4]
    rejected = site.decide("rejected")
    assert await update(5, 6, model=rejected) == [1, 2, 5, 6]
    site.decide("rolled_back", site.decide("promoted"))
    assert await update(7, 8, model=first) == [1, 2, 7, 8]
    site.decide("undecided")

    other = hand_over(site.gate, save(tmp_path / "other", [100]), "other")
    site.record(9, 10)
    site.decide("promoted")
    assert await update(11, 12, model=other) == [11, 12, 100]
    site.decide("promoted")
    assert await update(13, 14, model=other) == [11, 12, 13, 14, 100]
    site.decide("rejected")
    assert await update(15, 16, model=other) == [11, 12, 15, 16, 100]
    assert len([*tmp_path.glob("answers/learner/[!.]*")]) == 3
    learning.cancel()
    await asyncio.wait([learning])


async def test_it_waits_for_the_gate_and_for_enough_answers_and_takes_the_newest(tmp_path):
    site = Site(tmp_path, min_answers=3, max_answers=5)
    for tokens, candidates in [((1, 2), 0), ((3, 4, 5, 6, 7, 8), 1), ((), 1)]:
        site.record(*tokens)
        await learn(site.config, once=True)
        assert len(site.candidates()) == candidates
    site.decide("rejected")
    await learn(site.config, once=True)
    assert site.candidates() == [[4, 5, 6, 7, 8], [1, 2, 3]]


@pytest.mark.parametrize("meanwhile", ["rollback", "submission", "both"])
async def test_what_happens_during_an_update_costs_no_answer(tmp_path, monkeypatch, meanwhile):
    site, step = Site(tmp_path), Counting.step
    site.record(1, 2)
    await learn(site.config, once=True)
    first = site.decide("promoted")

    async def disturbed(*args):
        if meanwhile != "submission":
            site.decide("rolled_back", first)
        if meanwhile != "rollback":
            hand_over(site.gate, save(tmp_path / "other", [100]), "other")
        return await step(*args)

    site.record(3, 4)
    with monkeypatch.context() as patch:
        patch.setattr(Counting, "step", disturbed)
        await learn(site.config, once=True)
    if meanwhile != "rollback":
        assert site.decide("rejected") == "0002-other"
    await learn(site.config, once=True)
    assert site.candidates()[-1] == ([1, 2, 3, 4] if meanwhile == "submission" else [3, 4])


async def test_a_model_that_is_rolled_back_does_not_return_in_its_child(tmp_path, monkeypatch):
    monkeypatch.setattr(learner, "_POLL_SECONDS", 0.01)
    site = Site(tmp_path)
    site.record(1, 2)
    await learn(site.config, once=True)
    first = site.decide("promoted")
    site.record(3, 4)
    learning = asyncio.create_task(learn(site.config))
    await until(lambda: len(site.candidates()) == 2)
    child = site.decide("sharing")
    site.decide("rolled_back", first)
    await until(lambda: standing(site.gate).is_settled)
    assert f"trained from {first}" in standing(site.gate).latest[child].reason
    learning.cancel()
    await asyncio.wait([learning])


async def test_no_answer_stops_the_learner_for_good(tmp_path, monkeypatch, caplog):
    site, step = Site(tmp_path, batch_size=9), Counting.step

    async def with_little_memory(trainer, groups):
        if any(len(each.segments[0].token_ids) > 50 for each in groups[0].episodes):
            raise TrainerError("the trainer was killed by signal 9")
        return await step(trainer, groups)

    monkeypatch.setattr(Counting, "step", with_little_memory)
    site.record(1, 2, 3)
    with closing(FeedbackLog(site.config.realtime)) as log:
        log.add(("long", 0), Entry("base", time.time() - 1, False, "up"), noise(99))
        log._db.execute("UPDATE answers SET segment = x'00' WHERE number = 2")
    with pytest.raises(TrainerError, match=r"signal 9; .* realtime.max_tokens below 99"):
        await learn(site.config, once=True)
    lower = site.config.realtime.model_copy(update={"max_tokens": 50})
    await learn(site.config.model_copy(update={"realtime": lower}), once=True)
    assert site.candidates() == [[1, 3]] and "answer 2 is damaged" in caplog.text


def test_the_backlog_is_not_read_and_does_not_say_how_much_silence_to_keep():
    newest = [Entry("m", 0, False, "up"), Entry("m", 0, True)] * 50
    due = enumerate(chain(newest, repeat(Entry("m", 0, False), 1000)))
    config = RealtimeConfig(dir="d", min_answers=2, max_answers=100)
    assert [*select(due, {"m"}, config, Random(0)).rewards] == [*range(100)]
    assert next(due)[0] == 100


@pytest.mark.heavy
def test_a_kill_anywhere_neither_loses_an_answer_nor_trains_on_one_twice(tmp_path):
    code = (
        "import sys, pathlib, realtime.counting as c; c.kill_everywhere(pathlib.Path(sys.argv[1]))"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=ROOT / "tests")
    assert len(lines := output.splitlines()) > 40 and set(lines) == {b"[[1, 2, 3, 4]]"}


@pytest.mark.parametrize("unrated", [None, 0])
def test_scarce_ratings_do_not_move_the_threshold_of_silence(unrated):
    """Most contexts are easy, so the baseline is high. Half of all answers are silent."""
    chances, due = [0.15, 0.35, 1, 1], []
    for chance in chances:
        ratings = ["accept"] * round(200 * chance) + ["reject"] * round(200 * (1 - chance))
        due += [Entry("m", chance, False, each) for each in ratings + [None] * 800]
        due += [Entry("m", chance, True) for _ in range(1000)]
    Random(0).shuffle(due)
    config = RealtimeConfig(dir="d", rewards={"unrated": unrated})
    rewards = select(enumerate(due), {"m"}, config, Random(0)).rewards
    baseline = fmean(rewards.values())
    for chance in chances[:2]:
        # The gradient of the logit of showing, by which one answer's log-prob changes by a half.
        own = {n: reward - baseline for n, reward in rewards.items() if due[n].due == chance}
        pull = sum(-each if due[n].is_silent else each for n, each in own.items()) / 200
        assert pull == pytest.approx(chance - config.rewards.break_even, abs=0.03)
