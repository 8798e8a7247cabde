"""Samples of each stored format, as its version wrote them. Add new ones; never edit these."""

import csv
import json
import shutil

import pytest

from envfarm import TaskSet
from envfarm.config import RunConfig
from envfarm.episode import Episode
from envfarm.formats.tasks import load_tasks
from envfarm.grading.loading import graders_of
from envfarm.harness.setup import Harness
from envfarm.runs.reader import read_episode
from envfarm.runs.rows import read_episodes
from envfarm.runs.start import Start
from envfarm.runs.summary import summarise
from exports.samples import export_to
from support import BUGGY, ROOT, add_task, envfarm, read_rows

STORED = ROOT / "tests/stored"


def test_a_task_of_format_1_opens():
    [(_, task)] = load_tasks(str(STORED / "task-1"))
    assert task.workspace["calc.py"].data == BUGGY.encode()
    assert [(g.weight, g.gate, g.cache) for g in graders_of(task)] == [
        (1, True, True),
        (2, False, False),
    ]


def test_a_task_of_format_1_opens_whole_from_a_folder_and_from_jsonl():
    [task], [row] = (TaskSet.load(STORED / name) for name in ("task-1-machine", "tasks-1.jsonl"))
    stored = json.loads((STORED / "tasks-1.jsonl").read_text())
    assert task == row and task.model_dump(mode="json", include=set(stored)) == stored


def test_a_task_of_format_1_keeps_its_tools_its_prompt_and_its_linter():
    [task] = TaskSet.load(STORED / "task-1-tools")
    names = [schema["function"]["name"] for schema in Harness().toolbox(task).schemas]
    assert names == ["read_file", "edit_file", "diagnostics", "count_lines", "submit"]
    assert Harness().system_prompt(task, "/app") == "Work in /app."
    assert task.linter == 'python3 -I -m pyflakes "$1"'


def test_a_task_of_format_1_keeps_its_agent():
    [task] = TaskSet.load(STORED / "task-1-agent")
    assert task.agent.command == "python3 /opt/agent/agent.py"
    assert task.agent.image == str(STORED / "task-1-agent/Dockerfile")


def test_a_seed_generates_the_tasks_that_it_did_for_stored_runs():
    tasks = TaskSet.generate(
        lambda _, random: add_task(name=str(random.randrange(1000))), 3, seed=7
    )
    assert [task.name for task in tasks] == ["718", "77", "257"]


def test_the_digests_that_a_run_stores_of_its_task_stay_the_same():
    [(_, task)] = load_tasks(str(STORED / "task-1"))
    stored = json.loads((STORED / "start-1.json").read_text())
    assert Start.of(task).model_dump() == stored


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


def test_a_run_of_format_1_keeps_what_its_model_was_shown():
    first, second = read_episode(STORED / "run-1-contexts", "eval-00000-000").episode.contexts
    assert [tool["function"]["name"] for tool in second.tools] == ["shell", "read_file", "submit"]
    assert (first.system, first.summary_request, second.first_turn) == ("Be brief.", "Sum up.", 4)


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [*csv.DictReader(file)]


def read_parquet(path):
    from pyarrow import parquet

    return parquet.read_table(path).to_pylist()


@pytest.mark.parametrize(
    ("run", "kind", "name", "read"),
    [
        ("run-1-contexts", "chat", "chat.jsonl", read_rows),
        ("run-1", "tokens", "tokens.jsonl", read_rows),
        ("run-1", "csv", "table.csv", read_csv),
        pytest.param("run-1", "parquet", "table.parquet", read_parquet, marks=pytest.mark.heavy),
    ],
)
def test_an_export_of_format_1_keeps_every_field_that_it_had(tmp_path, run, kind, name, read):
    export_to(tmp_path / name, STORED / run, kind)
    for fresh, stored in zip(read(tmp_path / name), read(STORED / "export-1" / name), strict=True):
        assert {key: fresh[key] for key in stored} == stored


@pytest.mark.vm
@pytest.mark.usefixtures("sandboxes")
def test_a_regraded_run_of_format_1_gets_the_same_checks_again(tmp_path):
    here = shutil.copytree(STORED, tmp_path / "stored")
    result = envfarm("regrade", "run-1-regraded", cwd=here)
    assert result.returncode == 0 and "1 episode regraded: 0 moved" in result.stdout
    stored, fresh = (
        [
            (grade["grader"], check["name"], check["value"])
            for row in read_rows(here / "run-1-regraded/regrades" / number / "episodes.jsonl")
            for grade in row["grades"]
            for check in grade["score"]["checks"]
        ]
        for number in ("001", "002")
    )
    assert len(stored) == 5 and fresh == stored


@pytest.mark.vm
@pytest.mark.usefixtures("sandboxes")
@pytest.mark.parametrize(("name", "episodes"), [("run-1-regraded", 1), ("run-1-resumed", 2)])
def test_an_unfinished_run_of_format_1_is_resumed(tmp_path, name, episodes):
    """The second has its task's digest, an earlier resume, and a last row that is cut short."""
    run = shutil.copytree(STORED / name, tmp_path / name)
    facts = json.loads((run / "run.json").read_text())
    facts["config"]["tasks"] = str(STORED / facts["config"]["tasks"])
    (run / "run.json").write_text(json.dumps(facts | {"status": "running"}))
    result = envfarm("run", "--resume", "--out", run)
    assert result.returncode == 0 and f"with {episodes} episodes recorded" in result.stderr
    assert len(read_rows(run / "episodes.jsonl")) == episodes
