"""What needs no machine: faults from episodes, the report, and a guest's list of files."""

import os
import zlib
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm import Check, GuestError, Score
from envfarm.authoring.validation import Fault, Kind, Verdict
from envfarm.authoring.validation.disk import _records, list_disk
from envfarm.authoring.validation.report import report
from envfarm.authoring.validation.rewards import faults_of
from envfarm.cli.text import printable
from envfarm.episode import Episode, Grade, Status
from envfarm.guest import inventory
from support import write_files


def episode(reward, **checks):
    score = Score(value=reward, checks=[Check(name=n, value=v) for n, v in checks.items()])
    grade = Grade(grader="pytest", weight=1, gate=False, score=score)
    return Episode(id="e", task="t", status=Status.FINISHED, reward=reward, grades=[grade])


def test_a_flaky_test_is_named_even_when_the_reward_never_moves():
    [fault] = faults_of([episode(1)] * 2, [episode(0, a=0, b=1), episode(0, a=0, b=0)])
    assert fault.message == "repeats of doing nothing disagree, with rewards 0, 0; flaky: b"
    assert fault.output.startswith("b: passed 1 of 2 times")


def test_a_reward_that_varies_is_flaky_and_not_also_wrong():
    faults = faults_of([episode(1), episode(0)], [episode(0), episode(1)])
    assert [fault.kind for fault in faults] == [Kind.FLAKY, Kind.FLAKY]


def test_partial_credit_is_wrong_for_both():
    faults = faults_of([episode(0.5)], [episode(0.25)])
    assert [fault.kind for fault in faults] == [Kind.UNSOLVED, Kind.FREE_REWARD]


def test_the_report_of_a_thousand_tasks_is_short_and_has_every_kind_of_fault():
    flood = Fault(Kind.UNSOLVED, "scores 0", "first\n" + "\x1b[2Jnoise\n" * 10_000 + "last")
    verdicts = [Verdict(f"bad-{n}", [flood]) for n in range(500)]
    verdicts += [Verdict(f"good-{n}", unchecked=["no judge"]) for n in range(499)]
    text = report([*verdicts, Verdict("odd\r", [Fault(Kind.LEAK, "a copy")])], printable)
    assert text.count("\n") < 450 and all(line.isprintable() for line in text.split("\n"))
    for part in (
        "| first",
        "| last",
        "odd",
        "leak: a copy",
        "unsolved (500)",
        "494 more: no judge",
    ):
        assert part in text
    assert text.endswith("Tasks that passed: 499 of 1000. Of those, not fully checked: 499.")


async def test_a_disk_is_listed_whole_across_pages_and_follows_no_link(tmp_path, monkeypatch):
    files = {f"{n}/a b\n{m}": "x" * m for n in range(4) for m in range(3)}
    files[os.fsdecode(b"0/\xff")] = "odd"
    (write_files(tmp_path, files) / "loop").symlink_to(tmp_path)
    monkeypatch.setattr(inventory, "_PAGE_FILES", 2)

    async def call(operation, payload, seconds):
        return inventory.list_files(payload)

    disk = await list_disk(SimpleNamespace(link=SimpleNamespace(call=call)), str(tmp_path))
    assert disk.sizes == {f"{tmp_path}/{path}": len(text) for path, text in files.items()}


@given(st.binary(min_size=1).filter(lambda data: b" " not in data and data.strip(b"\0")))
def test_a_malformed_list_is_the_guests_fault(data):
    with pytest.raises(GuestError):
        list(_records(zlib.compress(b"12 /a\0" + data)))
