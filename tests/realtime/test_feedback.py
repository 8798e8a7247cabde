"""The route and the record, over HTTP."""

import asyncio
import shutil
import sqlite3
import stat
import threading
import time
from contextlib import closing
from random import Random
from statistics import fmean

import pytest

from envfarm.config.realtime import RealtimeConfig
from envfarm.errors import InputError
from envfarm.serving import feedback, feedback_log, feedback_writer
from envfarm.serving.feedback_log import Entry, FeedbackLog, Update
from realtime.rig import noise, segment_of, served
from support import ROOT


def opened(folder, **settings):
    return closing(FeedbackLog(RealtimeConfig(dir=str(folder), **settings)))


@pytest.fixture(autouse=True)
def later(monkeypatch):
    """Moves the clock on."""
    monkeypatch.delenv("ENVFARM_API_KEY", raising=False)

    def move(seconds, now=time.time):
        monkeypatch.setattr(time, "time", lambda: now() + seconds)

    return move


async def test_a_rating_counts_once_even_across_a_restart(tmp_path, later):
    async with served(tmp_path) as client:
        id_ = await client.ask(["a", "b", "c", "."])
        assert [await client.rate(id_, each) for each in ("up", "up", "down")] == [True, True, 409]
        assert await client.rate(id_, choice=4) == await client.rate("other") == 404
        assert client.ratings == [("m", 1)]
    async with served(tmp_path) as client:
        assert [await client.rate(id_, each) for each in ("down", "up")] == [409, True]
        again = (client.rate(id_, "reject", choice=1) for _ in range(3))
        assert await asyncio.gather(*again) == [True] * 3
        assert client.ratings == [("m", 0)]
        with opened(tmp_path) as log:
            assert not [*log.due()]
            later(601)
            assert await client.rate(id_, choice=2) == 404
            assert not log.rate((id_, 2), "up")
            found = {log.segment(n).token_ids[1]: (e.rating, e.is_silent) for n, e in log.due()}
    assert found == {97: ("up", 0), 98: ("reject", 0), 99: (None, 0), 46: (None, 1)}


async def test_silence_does_not_drown_scarce_ratings_at_the_gate(tmp_path):
    """Half of the answers are silent and half are good, so the mean is midway between the two."""
    async with served(tmp_path) as client:
        for _ in range(20):
            await client.rate(await client.ask(["a"] * 10, store=False))
            await client.ask(["."] * 10, store=False)
    assert fmean(reward for _, reward in client.ratings) == pytest.approx(0.625, abs=0.1)


async def test_an_answer_that_is_too_long_is_not_recorded(tmp_path):
    async with served(tmp_path, max_tokens=4) as client:
        assert [await client.rate(await client.ask(each)) for each in ("abcd", "abc")] == [0, 1]
        assert await client.counts() == {"recorded": 1, "dropped": 0, "untrainable": 1}


def test_a_backlog_is_read_by_the_page_with_no_lock_in_between(tmp_path, monkeypatch):
    monkeypatch.setattr(feedback_log, "_PAGE_ROWS", 2)
    with opened(tmp_path) as log, opened(tmp_path) as other:
        for n in range(7):
            log.add((str(n), 0), Entry("m", time.time() - 1, False, "up"), segment_of(n, 1))
        assert next(due := log.due())[0] == 7
        other.spend([3], None)
        assert [number for number, _ in due] == [6, 5, 4, 2, 1]


async def test_nothing_is_kept_unless_both_sides_want_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with served() as client:
        assert await client.rate(await client.ask()) == 404
    async with served(release={"dir": "gate"}) as client:
        assert await client.rate(await client.ask("."), "down") is False
        assert client.ratings == [("m", 0)]
    assert not [*tmp_path.iterdir()]
    async with served(tmp_path) as client:
        id_ = await client.ask(store=False)
        assert await client.rate(id_) is False and client.ratings == [("m", 1)]
        assert not any((await client.counts()).values())
        assert not any(id_.encode() in file.read_bytes() for file in tmp_path.iterdir())


async def test_a_bad_body_is_refused_by_name(tmp_path):
    bodies = {
        "[": None,
        "[]": None,
        '{"id": "\\ud800", "rating": "up"}': None,
        '{"rating": "up"}': "id",
        '{"id": "a", "rating": 1}': "rating",
        '{"id": "a", "rating": "up", "choice": true}': "choice",
        '{"id": "a", "rating": "up", "index": 1}': "index",
    }
    async with served(tmp_path) as client:
        for body, param in bodies.items():
            status, said = await client.post("feedback", body)
            assert (status, said["error"]["param"]) == (400, param)


async def test_a_full_disk_fails_no_request_and_recording_resumes(tmp_path, monkeypatch, caplog):
    limit, add = [1], FeedbackLog.add

    def add_within_limit(log, *args):
        log._db.execute(f"PRAGMA max_page_count = {limit[0]}")
        return add(log, *args)

    monkeypatch.setattr(FeedbackLog, "add", add_within_limit)
    async with served(tmp_path) as client:
        for _ in range(2):
            assert await client.rate(await client.ask(Random(0).randbytes(8000).hex())) is False
        limit[0] = 1000
        assert await client.rate(await client.ask()) is True
        assert await client.counts() == {"recorded": 1, "dropped": 2, "untrainable": 0}
        assert len(client.ratings) == 3 and caplog.text.count("disk is full") == 1


async def test_memory_is_bounded_while_the_disk_hangs(tmp_path, monkeypatch):
    moving, add = threading.Event(), FeedbackLog.add
    monkeypatch.setattr(FeedbackLog, "add", lambda *args: moving.wait() and add(*args))
    monkeypatch.setattr(feedback_writer, "_MOST_WAITING_TOKENS", 5)
    monkeypatch.setattr(feedback, "_MOST_REMEMBERED", 2)
    async with served(tmp_path) as client:
        ids = [await client.ask() for _ in range(5)]
        moving.set()
        assert [await client.rate(id_) for id_ in ids[::-1]] == [False, False, 404, True, True]


def test_the_oldest_answers_make_room(tmp_path):
    segment = noise(20_000)
    with opened(tmp_path, max_mib=1) as log:
        dropped = sum(log.add((str(n), 0), Entry("m", 0, False), segment) for n in range(30))
        assert dropped and [*dict(log.due())] == [*range(30, dropped, -1)]
    assert 0.9 < log.path.stat().st_size / 2**20 < 1.1


@pytest.mark.parametrize("unrated", [None, -0.1])
def test_what_is_of_no_more_use_is_erased(tmp_path, later, unrated):
    def is_on_disk(blob):
        return any(blob in file.read_bytes() for file in tmp_path.iterdir())

    with opened(tmp_path, rewards={"unrated": unrated}) as log:
        for n, rating in enumerate([None, "up", "up"]):
            log.add((str(n), 0), Entry("m", time.time() + 60, False, rating), segment_of(n, 1))
        blobs = [blob for [blob] in log._db.execute("SELECT segment FROM answers")]
        later(61)
        log.spend([2], None)
        assert [*map(is_on_disk, blobs)] == [unrated is not None, False, True]
        later(8 * 86400)
        log.sweep()
        assert not [*log.due()] and not any(map(is_on_disk, blobs))


def test_only_its_owner_can_read_the_record(tmp_path):
    with opened(folder := tmp_path / "my answers"):
        modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600, 0o600, 0o600]


def test_format_1_opens_and_anything_else_is_refused(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/realtime-1", tmp_path / "answers")
    with opened(folder) as log:
        assert dict(log.due()) == {1: Entry("base", 1e9, False, "accept")}
        assert log.segment(1) == segment_of(1, 2, 3)
        assert log.updates() == [Update("learned-0a1b2c3d", "base", "base")]
    with closing(sqlite3.connect(log.path)) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="format 2 needs a newer envfarm"):
        opened(folder)
    log.path.write_text("notes" * 100)
    for path, cause in [(folder, "not a database"), (tmp_path, "not empty"), (log.path, "exists")]:
        with pytest.raises(InputError, match=f"realtime.dir: .*{cause}"):
            opened(path)
