"""The filters of the viewer and the exports."""

import json
import shutil
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm.errors import InputError
from envfarm.runs.selection import Selection
from runs.rows import row, select
from support import ROOT

ROWS = {
    "a": row(0, "fix-a", 1),
    "b": row(0.5, "fix-b", 2, status="truncated", flags=["protected"]),
    "c": row(1, "add[1]", 3, phase="heldout"),
    "d": row(None, "add1"),
}


@pytest.mark.parametrize(
    ("filters", "names"),
    [
        ({}, "abcd"),
        ({"task": "", "step": " ", "status": ""}, "abcd"),
        ({"task": "fix-*"}, "ab"),
        ({"task": " fix-a "}, "a"),
        ({"task": "fix"}, ""),
        ({"step": "2"}, "b"),
        ({"step": "2.."}, "bc"),
        ({"step": "1 .. 2"}, "ab"),
        ({"reward": "<1"}, "ab"),
        ({"reward": "> 0"}, "bc"),
        ({"reward": ">=.5"}, "bc"),
        ({"reward": "..0.5"}, "ab"),
        ({"reward": "=0"}, "a"),
        ({"status": "Error, truncated"}, "bd"),
        ({"phase": "heldout"}, "c"),
        ({"flag": "protected"}, "b"),
        ({"task": "fix-*", "reward": "0"}, "a"),
    ],
)
def test_a_filter_picks_its_rows(filters, names):
    selection = Selection.parse(**filters)
    assert "".join(name for name, each in ROWS.items() if selection.admits(each)) == names


def test_a_name_that_looks_like_a_pattern_finds_its_task():
    assert Selection.parse(task="add[1]").admits(ROWS["c"])


@pytest.mark.parametrize(
    ("filters", "words"),
    [
        ({"status": "finshed"}, "status: there is no 'finshed'; did you mean 'finished'"),
        ({"step": "3-9"}, "step: should be a number, LOW..HIGH"),
        ({"reward": "nan"}, "reward: should be a number"),
        ({"step": "9..3"}, "ends before it starts"),
        ({"text": "x" * 1001}, "text: longer than the limit"),
    ],
)
def test_a_bad_filter_is_named(filters, words):
    with pytest.raises(InputError, match=words):
        Selection.parse(**filters)


@given(st.sampled_from(["task", "step", "status"]), st.text("0123456789.<>=-e *[]\n", max_size=8))
def test_whatever_is_typed_is_a_filter_or_a_message(name, typed):
    with suppress(InputError):
        assert Selection.parse(**{name: typed}).admits(ROWS["a"]) in (True, False)


@pytest.fixture
def run(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/run-1", tmp_path / "run")
    path = run / "transcripts/train-00001-0000-001.json"
    transcript = json.loads(path.read_text())
    transcript["turns"][0]["text"] = 'Say "Hi"\nÜber \x1b[31m'
    path.write_text(json.dumps(transcript))
    (run / "submissions/train-00001-0000-000.diff").write_bytes(b"+import Sneaky \xff\n")
    return run


@pytest.mark.parametrize(
    ("text", "members"),
    [
        ('say "hi"\n', "1"),
        ("üBER", "1"),
        ("\x1b[31M", "1"),
        ("sneaky", "0"),
        ("0000-001", "1"),
        ("read_file", "10"),
        ("tool_calls", ""),
        ("u00dc", ""),
    ],
)
def test_text_is_found_where_it_was_written_and_not_in_the_json_around_it(run, text, members):
    assert "".join(each.id[-1] for each in select(run, Selection.parse(text=text))) == members


def test_a_pruned_episode_is_selected_but_has_no_text(run):
    shutil.rmtree(run / "transcripts")
    assert len(select(run, Selection())) == 2
    assert not select(run, Selection.parse(text="read_file"))
