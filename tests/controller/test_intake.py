"""Which tasks a run gets, and when it finds a broken one."""

import json

import pytest

from envfarm import InputError, TaskSet
from envfarm.config import RunConfig
from envfarm.controller import intake as intake_module
from envfarm.controller.intake import Intake, together
from envfarm.controller.plan import begin_plan, make_plan
from envfarm.formats.config_file import load_config, overrides_from
from support import add_task, envfarm, read_rows, write_files

DIFF = {"type": "diff", "max_files": 1}


def row(name, **fields):
    return {"name": str(name), "instruction": f"Do {name}.", "graders": [DIFF]} | fields


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(each)}\n" for each in rows))
    return str(path)


def config(**keys):
    return RunConfig.model_validate({"policy": "noop", **keys})


def with_heldout(source, share, **keys):
    settings = config(tasks=str(source), heldout={"share": share}, train={}, group_size=2, **keys)
    return Intake(settings, check=lambda task: None)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (row("z", cpus=0), r"tasks.jsonl:6: cpus: should be"),
        (row("z", image="pyton"), r"tasks.jsonl:6: image: .*did you mean 'python'"),
        (row("z", graders=[DIFF | {"wieght": 1}]), r"tasks.jsonl:6: graders\[0\].wieght"),
        (row(0), r"tasks.jsonl:6: name: '0' is taken"),
    ],
)
async def test_a_broken_task_past_the_start_is_still_named(tmp_path, monkeypatch, last, message):
    settings = config(tasks=write_rows(tmp_path / "tasks.jsonl", [*map(row, range(5)), last]))
    with pytest.raises(InputError, match=message):
        begin_plan(settings)
    monkeypatch.setattr(intake_module, "_START_STEPS", 3)
    plan, intake = begin_plan(settings)
    assert plan.tasks[0].name == "0"
    with pytest.raises(InputError, match=message):
        await intake.check_in_the_background()
    with pytest.raises(InputError, match=message):
        make_plan(settings)


def test_a_mix_is_read_from_beside_its_config_and_filtered_by_tags(tmp_path):
    write_rows(tmp_path / "a.jsonl", [row("a1", tags=["easy"]), row("a2", tags=["easy", "odd"])])
    write_rows(tmp_path / "b.jsonl", [row("b1", tags=["node"]), row("b2")])
    text = 'policy = "noop"\ntags = "!odd"\n'
    text += 'mix = [{ tasks = "a.jsonl", weight = 3 }, { tasks = "b.jsonl", tags = "node" }]'
    file = write_files(tmp_path, {"run.toml": text}) / "run.toml"

    def names(*assignments):
        settings = load_config(RunConfig, file, overrides_from({}, assignments))
        return [task.name for task in make_plan(settings).tasks]

    assert names() == ["a1", "b1"]
    assert names(f"tasks={tmp_path}/b.jsonl") == ["b1", "b2"]
    with pytest.raises(InputError, match=r"a\.jsonl: no task matches the tags hard"):
        names("tags=hard")


def test_a_held_out_share_is_the_sdks_split_whatever_the_seed(tmp_path):
    source = write_rows(tmp_path / "tasks.jsonl", map(row, range(30)))
    intake = with_heldout(source, 0.3, seed=5)
    assert [list(together(intake.parts)), list(together(intake.heldout))] == [
        *map(list, TaskSet.load(source).split(0.3))
    ]


@pytest.mark.parametrize(
    ("share", "message"),
    [(1e-9, "holds out none"), (1 - 1e-9, "leaves none"), (0.5, "is also a held-out task")],
)
def test_a_split_that_could_measure_nothing_is_refused(tmp_path, share, message):
    TaskSet(add_task(name=f"t{n}") for n in range(9)).save(source := tmp_path / "twins.jsonl")
    with pytest.raises(InputError, match=message):
        with_heldout(source, share)


def test_a_twin_of_a_held_out_task_is_refused_when_it_is_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(intake_module, "_START_STEPS", 2)
    for side in ("train", "held"):
        write_files(tmp_path / side, {"Dockerfile": "FROM envfarm/python"})
    twin = row("twin", image="Dockerfile")
    train = write_rows(tmp_path / "train/t.jsonl", [*map(row, range(5)), twin | {"name": "other"}])
    held = write_rows(tmp_path / "held/t.jsonl", [twin])
    settings = config(tasks=train, heldout={"tasks": held}, train={}, group_size=2)
    intake = Intake(settings, check=lambda task: None)
    with pytest.raises(InputError, match=r"t\.jsonl:6: heldout: 'other' is also a held-out task"):
        intake.parts[0].get(5)


GENERATOR = """
import pathlib, time
from envfarm import Task

def tasks():
    rows = pathlib.Path("run/episodes.jsonl")
    for number in range(10**6):
        has_begun = rows.exists() and rows.stat().st_size
        time.sleep(0.001 * (number > 1000))
        graders = [{"type": "diff", "max_files": 1}]
        yield Task(name=str(number), instruction="Go.", graders=graders, cpus=0 if has_begun else 1)
"""


@pytest.mark.vm
@pytest.mark.usefixtures("sandboxes")
def test_rollouts_start_before_a_set_ends_and_outlast_a_late_fault(tmp_path):
    write_files(tmp_path, {"make.py": GENERATOR})
    options = ("--policy", "noop", "--backend", "process", "--out", "run", "--set", "concurrency=1")
    result = envfarm("run", "--tasks", "make.py:tasks", *options, cwd=tmp_path)
    assert result.returncode == 2 and "make.py:tasks: cpus: should be" in result.stderr
    assert read_rows(tmp_path / "run/episodes.jsonl")[0]["reward"] == 1
    assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "failed"
