"""What a run records for its viewer."""

import json
import socket

import pytest

from envfarm.controller.activity import Activity
from envfarm.runs.timeline import Moment
from support import ADD_TOML, add_task_folder, envfarm, read_rows, write_files

JUDGE = """
from envfarm import Grader, Score

class Sour(Grader):
    def required_models(self):
        return ["judge"]

    async def grade(self, attempt):
        return Score(value=0)
"""
GRADERS = """
[[graders]]
type = "diff"
protected = ["Makefile"]
[[graders]]
type = "judge.py:Sour"
"""
COMMAND = "sleep 2.5; touch Makefile; sed -i s/-/+/ calc.py"


@pytest.mark.vm
@pytest.mark.usefixtures("sandboxes")
def test_a_run_records_its_timeline_and_what_is_worth_a_look(tmp_path):
    call = json.dumps({"tool": "shell", "args": {"command": COMMAND}})
    add_task_folder(tmp_path / "add", ADD_TOML + GRADERS)
    write_files(tmp_path, {"add/judge.py": JUDGE, "calls.jsonl": call})
    with socket.create_server(("127.0.0.1", 0)) as unasked:
        result = envfarm(
            *("run", "--tasks", "add", "--policy", "script:calls.jsonl", "--backend", "process"),
            *("--group-size", 2, "--out", "out", "--set", "farm.cpu_slots=2"),
            *("--set", "models.judge.spec=openai:never-asked"),
            cwd=tmp_path,
            OPENAI_BASE_URL=f"http://127.0.0.1:{unasked.getsockname()[1]}/v1",
        )
    assert result.returncode == 0, result.stderr
    row = read_rows(tmp_path / "out/episodes.jsonl")[0]
    assert list(row["scores"].values()) == [1, 0, 0]
    assert row["flags"] == ["disagreement", "protected"]
    moments = map(Moment.model_validate, read_rows(tmp_path / "out/timeline.jsonl"))
    busiest = max(moments, key=lambda m: (m.jobs["farm"], m.running))
    assert (busiest.jobs["farm"], busiest.busy["farm"], busiest.running) == (2, 1, 2)
    assert busiest.stages == ["evaluation"]


def test_totals_count_every_job_and_outlast_a_lap():
    now = 0
    activity = Activity(lambda: now)
    with activity.busy("farm"), activity.busy("farm"):
        now = 3
        activity.lap()
    now = 5
    totals = activity.totals()
    assert (totals.busy["farm"], totals.jobs["farm"], totals.jobs["trainer"]) == (3, 6, 0)
