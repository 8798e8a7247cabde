"""A change is measured against what the policy started with, whoever made that."""

import pytest

from envfarm.diff import unified_diff
from envfarm.farm import originals
from envfarm.files import File, Submission, digest
from envfarm_graders.rubric.changes import changes_of
from support import add_task, run_episode, shell

MADE = ["seq 100 >made.txt", "echo '# built' >>calc.py"]


def limited_to(lines, **fields):
    return add_task({"type": "diff", "max_lines": lines}, setup=MADE, **fields)


@pytest.mark.vm
@pytest.mark.parametrize("carry", ["files", "disk"])
async def test_an_edit_to_a_file_from_set_up_is_as_small_as_it_was(sandboxes, carry):
    task = limited_to(2, carry=carry)
    episode = await run_episode(sandboxes, task, shell("sed -i s/^50$/half/ made.txt"))
    assert episode.reward == 1
    assert "\n-50\n+half\n" in unified_diff(task.workspace, episode.submission)
    [shown] = changes_of(task.workspace, episode.submission)
    assert shown.existed and "-50\n" in shown.text


@pytest.mark.vm
@pytest.mark.parametrize(("command", "lines"), [("rm made.txt", 100), ("sed -i '$d' calc.py", 1)])
async def test_undoing_set_up_is_a_change(sandboxes, command, lines):
    episode = await run_episode(sandboxes, limited_to(0), shell(command))
    assert episode.reward == 0 and f"lines: {lines}," in episode.grades[0].score.reason


@pytest.mark.vm
async def test_an_original_that_is_too_large_to_read_is_over_any_line_limit(sandboxes, monkeypatch):
    monkeypatch.setattr(originals, "MAX_ORIGINAL_BYTES", 100)
    episode = await run_episode(sandboxes, limited_to(1000), shell("rm made.txt"))
    assert episode.reward == 0 and "too large to count" in episode.grades[0].score.reason


def test_the_score_cache_tells_apart_all_that_a_grader_can():
    changes = {"a": File(), "b": File()}
    submissions = [
        Submission(changes, order="ab"),
        Submission(changes, order="ba"),
        Submission(changes, {"a": File(data=b"x")}, order="ab"),
    ]
    assert len(set(map(digest, submissions))) == 3
