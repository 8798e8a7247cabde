"""What a resume refuses, carries over, runs again and keeps."""

import json
import shutil
from pathlib import Path
from unittest.mock import AsyncMock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envfarm.config import RunConfig
from envfarm.errors import PolicyError
from envfarm.runs import rows
from envfarm.runs.changes import config_changes
from envfarm.runs.writer import RunWriter
from resume import toy
from resume.toy import run, state, whole_rows

RESUME = ("run.toml", "--resume")


@pytest.fixture
def evaluation(tmp_path, monkeypatch):
    toy.lay_out(tmp_path, toy.EVALUATION)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def training(evaluation):
    Path("run.toml").write_text(toy.TRAINING)


def facts():
    return json.loads(Path("out/run.json").read_text())


def amend(**changes):
    Path("out/run.json").write_text(json.dumps(facts() | changes, indent=2) + "\n")


def all_files():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


def fail_on(pattern, *arguments):
    Path("broken").write_text(pattern)
    assert run(*RESUME, *arguments) == 1
    Path("broken").unlink()
    Path("ran").write_text("")


def replace(file, old, new):
    Path(file).write_text(Path(file).read_text().replace(old, new))


def test_a_finished_run_is_left_alone_unless_it_gets_more_steps(training, capsys):
    assert run("run.toml", "--out", "longer", "--steps", 6) == 0
    assert run(*RESUME) == 0
    before = all_files()
    assert run("--resume", "--out", "out", "--set", "concurrency=3") == 0
    assert all_files() == before and "nothing to resume" in capsys.readouterr().err
    assert run("--resume", "--out", "out", "--steps", 6) == 0
    assert "train.steps was 5, and is now 6" in capsys.readouterr().err
    weights = (Path(out, "checkpoints/step-000006/model.bin") for out in ("out", "longer"))
    assert len({path.read_text() for path in weights}) == 1
    [resume] = facts()["resumes"]
    assert (resume["checkpoint"], resume["changes"]) == (5, {"train.steps": {"old": 5, "new": 6}})


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda: replace("run.toml", "group_size = 3", "group_size = 4\nseed = 7"),
            "group_size was 3, and is now 4; seed was 0, and is now 7",
        ),
        (lambda: replace("heldout.jsonl", "Do h1", "Do  h1"), "task 'h1' has changed"),
        (lambda: replace("tasks.jsonl", "Do t1", "Do  t1"), "task 't1' has changed"),
        (lambda: toy.write_tasks("tasks.jsonl", 9), "and would now be of 't"),
        (lambda: toy.write_tasks("heldout.jsonl", 1), "no task is in its place"),
        (lambda: toy.write_tasks("heldout.jsonl", 3), "held-out task 'h2' is new"),
        (lambda: replace("model/model.bin", "start", "other"), "started from: see model.bin"),
        (lambda: replace("out/metrics.jsonl", '"step": 3', '"step": "3"'), "metrics.jsonl:3: step"),
        (lambda: Path("out/transcripts/train-00003-0000-001.json").unlink(), "was not kept"),
    ],
)
def test_a_change_is_named_and_nothing_is_lost(training, capsys, change, message):
    fail_on("train-00004-*", "--set", "errors.budget=0")
    change()
    before = all_files()
    capsys.readouterr()
    assert run(*RESUME) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert all_files() == before


def test_which_keys_may_change():
    def verdicts(old, new):
        base = {"tasks": "-", "policy": "vllm:a", "group_size": 2, "models": {"j": {"spec": "a"}}}
        configs = (RunConfig.model_validate(base | each) for each in (old, new))
        return {change.key: change.is_allowed for change in config_changes(*configs)}

    judge = {"spec": "b", "timeout": 5.0, "extra_body": {"timeout": 1}}
    assert verdicts({}, {"policy": "vllm:b,c", "farm": {"warm": 1}, "models": {"j": judge}}) == {
        "policy": True,
        "farm.warm": True,
        "models.j.timeout": True,
        "models.j.extra_body": False,
        "models.j.spec": False,
    }
    assert verdicts({}, {"policy": "sglang:a", "train": {}}) == {"policy": False, "train": False}
    assert verdicts({"train": {}}, {"train": {"steps": 99}}) == {"train.steps": False}


def test_a_copied_model_and_a_config_from_before_a_key_existed_are_no_change(training):
    fail_on("train-00002-*", "--set", "errors.budget=0")
    Path("model/model.bin").write_text("start")
    config = facts()["config"]
    del config["keep"], config["train"]["max_grad_norm"]
    amend(config=config)
    assert run("--resume", "--out", "out") == 0
    assert facts()["resumes"][0]["changes"] == {}


def test_resume_needs_a_directory_of_its_own(evaluation, capsys):
    assert run("--tasks", "tasks.jsonl", "--policy", "noop", "--resume") == 2
    assert run("--resume") == 2
    assert capsys.readouterr().err.count("pass --out DIR") == 2
    assert run("--resume", "--out", "out") == 2 and not Path("out").exists()
    assert "holds no run to resume" in capsys.readouterr().err
    writer = RunWriter(Path("out"), RunConfig(tasks="-", policy="-"))
    assert run(*RESUME) == 2
    assert "another process is writing this run" in capsys.readouterr().err
    writer.finish("failed")


def test_a_failed_evaluation_runs_its_errors_again_and_nothing_else(evaluation, capsys):
    fail_on("eval-00001-00[02]")
    scored = [row for row in whole_rows("episodes.jsonl") if row["reward"] is not None]
    assert run(*RESUME) == 0
    found = whole_rows("episodes.jsonl")
    assert found[: len(scored)] == scored and None not in {row["reward"] for row in found}
    assert sorted(row["id"] for row in found) == [
        f"eval-{group:05}-{member:03}" for group in range(5) for member in range(3)
    ]
    assert len(Path("ran").read_text().split()) == 15 - len(scored)
    assert "over 1 resume: 15 finished" in capsys.readouterr().out
    assert (facts()["error"], facts()["resumes"][0]["retried_errors"]) == (None, 2)


def test_a_group_whose_rows_were_cut_is_completed_from_its_transcripts(evaluation):
    assert run(*RESUME) == 0
    rows = Path("out/episodes.jsonl").read_text()
    Path("out/episodes.jsonl").write_text("".join(rows.splitlines(keepends=True)[:-1]))
    Path("ran").write_text("")
    amend(status="running")
    assert run(*RESUME) == 0
    assert (Path("out/episodes.jsonl").read_text(), Path("ran").read_text()) == (rows, "")


def test_a_killed_run_keeps_its_errors_and_they_count_in_its_budget(evaluation, capsys):
    fail_on("eval-00000-00[02]", "--set", "concurrency=1")
    amend(status="running")
    fail_on("eval-00004-000", "--set", "errors.budget=0.15")
    assert "3 of 15 episodes ended in error" in capsys.readouterr().err


def test_a_fault_that_lasts_takes_no_step_however_often_the_run_is_restarted(training):
    Path("broken").write_text("train-00001-0000-000 train-0000[3-5]-*")
    assert [run(*RESUME) for _ in range(3)] == [1, 1, 1]
    assert [row["step"] for row in whole_rows("metrics.jsonl")] == [1, 2]
    Path("broken").unlink()
    assert run(*RESUME) == 0
    errors = [row["id"] for row in whole_rows("episodes.jsonl") if row["reward"] is None]
    assert errors == ["train-00001-0000-000"]


def test_errors_that_are_run_again_come_out_as_in_an_unbroken_run(training):
    assert run("run.toml") == 0
    unbroken = state()
    shutil.rmtree("out")
    fail_on("train-00004-0001-00[02]", "--set", "errors.budget=0")
    assert run(*RESUME) == 0 and state() == unbroken


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("broken", "change"), [("00005", "train.steps=6"), ("00003", "heldout.every=4")]
)
def test_a_heldout_evaluation_is_completed_though_it_is_no_longer_due(training, broken, change):
    fail_on(f"heldout-{broken}-0001-000", "--set", "errors.budget=0")
    assert run(*RESUME, "--set", change) == 0
    found = [row for row in whole_rows("episodes.jsonl") if f"heldout-{broken}" in row["id"]]
    assert len(found) == 2 and None not in {row["reward"] for row in found}


def test_a_resume_that_fails_before_any_episode_keeps_the_run(evaluation, monkeypatch):
    assert run("run.toml") == 0
    amend(status="running")
    Path("out/episodes.jsonl").write_text("")
    monkeypatch.setattr(toy.Policy, "open", AsyncMock(side_effect=PolicyError("no engine")))
    assert run(*RESUME) == 1 and facts()["status"] == "running"


def test_what_is_kept(training, capsys):
    keep = 'keep={ checkpoints = 2, transcripts = "none", last_steps = 1, every = 2 }'
    assert run("run.toml", "--set", keep) == 0
    assert sorted(p.name for p in Path("out/checkpoints").iterdir()) == [
        "step-000004",
        "step-000005",
    ]
    kept = {row["id"] for row in whole_rows("episodes.jsonl") if row["step"] in (0, 2, 4, 5)}
    for folder in ("transcripts", "submissions"):
        assert {path.stem for path in Path("out", folder).iterdir()} == kept


def test_transcripts_are_kept_by_their_groups_rewards(evaluation):
    Path("broken").write_text("eval-00003-001")
    for out in ("unsolved", "errors"):
        assert run("run.toml", "--out", out, "--set", f"keep.transcripts={out}") == 0
        found = list(rows.read_episodes(Path(out)))
        failed = {r.group for r in found if r.reward is None or (out, r.reward) == ("unsolved", 0)}
        kept = {path.stem for path in Path(out, "transcripts").iterdir()}
        assert kept == {row.id for row in found if row.group in failed} and 0 < len(failed) < 5


def test_a_shared_store_gets_a_folder_for_the_run_which_a_resume_empties(training, monkeypatch):
    stores, publish = [], toy.Trainer.publish

    async def watched(trainer, feed):
        stores.append(trainer.store)
        await publish(trainer, feed)

    monkeypatch.setattr(toy.Trainer, "publish", watched)
    Path("run.toml").write_text(f'{toy.TRAINING}weights.store = "shared"\n')
    fail_on("train-00002-*", "--set", "errors.budget=0")
    stores[0].mkdir()
    (stores[0] / "left over").touch()
    shutil.copytree("out", "copy")
    config = Path("run.toml").absolute()
    assert run(config, "--resume") == 0 and state()["status"] == "finished"
    assert {store.parent for store in stores} == {config.parent / "shared"}
    assert len(set(stores)) == 1
    assert run(config, "--resume", "--out", "copy") == 0 and len(set(stores)) == 2
    assert not list(Path("shared").iterdir())


@given(st.lists(st.text(max_size=5), max_size=4), st.integers(0, 200), st.integers(0, 3))
def test_a_file_that_is_cut_anywhere_keeps_its_whole_rows(tmp_path_factory, notes, size, zeros):
    folder = tmp_path_factory.getbasetemp()
    lines = [json.dumps({"step": 1, "reward_mean": None, "note": note}) for note in notes]
    content = "".join(f"{line}\n" for line in lines)[:size] + "\0" * zeros
    whole = [line for line in content.split("\n") if line in lines]
    (folder / rows.METRICS).write_text(content)
    assert rows.read_metrics(folder) == list(map(json.loads, whole))
    rows.mend(folder / rows.METRICS)
    assert (folder / rows.METRICS).read_text() == "".join(f"{line}\n" for line in whole)
