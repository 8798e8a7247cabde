"""The output folder after a kill, and when it holds something else."""

import shutil

import pytest

from envfarm.authoring.synthesis.candidates import Method
from envfarm.authoring.synthesis.journal import JOURNAL, Outcome, open_journal
from envfarm.authoring.synthesis.report import yield_table
from envfarm.errors import InputError
from envfarm.formats.task_folder import load_task_folder
from support import ROOT, add_task, write_files

STORED = ROOT / "tests/stored/synthesis-1"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "out")


def outcome(name):
    return Outcome(candidate=name, method=Method.PLANT, task=name)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_stored_journal_opens(folder):
    with open_journal(folder) as journal:
        assert journal.header.repository == "odds-and-ends"
        assert "tests/test_numbers.py::test_countdown" in journal.header.baseline.tests
        table = yield_table(journal.outcomes, list(Method))
    assert ("kept", "1", "1", "1") in table


@pytest.mark.parametrize(("cut", "is_kept"), [(0, True), (1, True), (9, False)])
def test_a_kill_leaves_a_whole_task_or_none(folder, cut, is_kept):
    with open_journal(folder) as journal:
        journal.add(outcome("last"), add_task(name="last"))
    (folder / ".unfinished").mkdir()
    (folder / "last").rename(folder / ".unfinished/last")
    data = (folder / JOURNAL).read_bytes()
    (folder / JOURNAL).write_bytes(data[: len(data) - cut])
    with open_journal(folder) as journal:
        assert names(folder) == ["last"] * is_kept + [JOURNAL]
        journal.add(outcome("next"), add_task(name="next"))
    with open_journal(folder) as journal:
        assert journal.tasks() == ["last"] * is_kept + ["next"]
    assert load_task_folder(folder / "next").instruction == "Fix add."


def test_a_journal_saved_on_windows_opens(folder):
    with open_journal(folder) as journal:
        outcomes = journal.outcomes
    data = (folder / JOURNAL).read_bytes()
    (folder / JOURNAL).write_bytes(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"))
    with open_journal(folder) as journal:
        assert journal.outcomes == outcomes


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": "mine"}, "already holds notes.txt"),
        ({JOURNAL: "mine"}, "is not a journal of synthesis"),
        ({JOURNAL: '{"format":2}\n'}, "synthesis.jsonl:1: format: should be 1"),
    ],
)
def test_a_folder_of_other_things_is_refused_and_left_alone(tmp_path, files, message):
    write_files(tmp_path, files)
    with pytest.raises(InputError, match=message), open_journal(tmp_path):
        pass
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_another_repository_image_or_writer_is_refused(folder):
    with open_journal(folder) as journal:
        journal.check(journal.header.digest, ["python"])
        with pytest.raises(InputError, match="other files, those of odds-and-ends"):
            journal.check("0", ["python"])
        with pytest.raises(InputError, match="another image"):
            journal.check(journal.header.digest, ["python", "numpy"])
        with pytest.raises(InputError, match="another synthesis"), open_journal(folder):
            pass


def test_a_run_that_never_started_leaves_no_folder(tmp_path):
    with open_journal(tmp_path / "out"):
        assert names(tmp_path) == ["out"]
    assert names(tmp_path) == []
