"""Samples of each stored format, as its version wrote them. Add new ones; never edit these."""

import json

from envfarm.config import RunConfig
from envfarm.episode import Episode
from envfarm.formats.tasks import load_tasks
from envfarm.grading.loading import graders_of
from envfarm.runs.rows import read_episodes
from envfarm.runs.summary import summarise
from support import BUGGY, ROOT

STORED = ROOT / "tests/stored"


def test_a_task_of_format_1_opens():
    [(_, task)] = load_tasks(str(STORED / "task-1"))
    assert task.workspace["calc.py"].data == BUGGY.encode()
    assert [(g.weight, g.gate, g.cache) for g in graders_of(task)] == [
        (1, True, True),
        (2, False, False),
    ]


def test_a_run_of_format_1_opens():
    run = STORED / "run-1"
    assert (
        RunConfig.model_validate(json.loads((run / "run.json").read_text())["config"]).train.steps
        == 28
    )
    summary = summarise(run)
    assert (summary.results[0].reward_mean, summary.reward_curve) == (0.5, [0.375])
    for row in read_episodes(run):
        transcript = json.loads((run / "transcripts" / f"{row.id}.json").read_text())
        submission = json.loads((run / "submissions" / f"{row.id}.json").read_text())
        del transcript["format"], transcript["instruction"]
        episode = Episode.model_validate_json(
            json.dumps(transcript | {"submission": submission["changes"]})
        )
        assert episode.reward == row.reward and episode.segments[0].routes.layers == 2
        assert all(file.data.startswith(b"def ") for file in episode.submission.values())
