"""`[agent]` in each form of a task, and in a run's config."""

import pytest

from envfarm import InputError, TaskSet
from envfarm.config import FarmConfig, RunConfig
from envfarm.controller.plan import check_task
from envfarm.formats.config_file import load_config, parse_assignment
from envfarm.formats.foreign import is_foreign_folder
from envfarm.formats.twins import problem_digest
from support import ADD_TOML, add_task, add_task_folder, write_files

RECIPE = 'base = "python"\nrun = ["mkdir /opt/agent"]\n'


@pytest.mark.parametrize("name", ["folder", "tasks.jsonl"])
def test_a_task_is_the_same_problem_after_it_is_saved(tmp_path, name):
    table = '[agent]\ncommand = "go"\nimage = "a.toml"\n'
    write_files(add_task_folder(tmp_path / "add", ADD_TOML + table), {"a.toml": RECIPE})
    [task] = TaskSet.load(tmp_path / "add")
    TaskSet([task]).save(tmp_path / name)
    [copy] = TaskSet.load(tmp_path / name)
    plain = task.model_copy(update={"agent": None})
    assert problem_digest(copy) == problem_digest(task) != problem_digest(plain)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ('command = " "', "agent.command: should be a command"),
        ('image = "python"', "agent.command"),
        ('command = "go"\nimage = "../a.toml"', "agent.image: leads out"),
    ],
)
def test_a_bad_table_is_named(tmp_path, keys, words):
    with pytest.raises(InputError, match=words):
        list(TaskSet.load(add_task_folder(tmp_path / "add", f"{ADD_TOML}[agent]\n{keys}\n")))


def test_harbors_table_of_that_name_does_not_make_a_task_ours(tmp_path):
    files = {"task.toml": "[agent]\ntimeout_sec = 9\n[verifier]\n", "workspace/a": ""}
    assert is_foreign_folder(write_files(tmp_path, files))


def test_a_configs_image_is_relative_to_its_file(tmp_path):
    text = 'tasks = "t"\npolicy = "noop"\n[harness.agent]\ncommand = "a"\nimage = "a.toml"\n'
    file = write_files(tmp_path, {"run.toml": text}) / "run.toml"
    agent = load_config(
        RunConfig, file, [parse_assignment("harness.agent.command=b")]
    ).harness.agent
    assert (agent.command, agent.image) == ("b", str(tmp_path / "a.toml"))


def test_a_policy_that_cannot_answer_a_chat_is_refused():
    with pytest.raises(InputError, match="agent: this policy cannot answer"):
        check_task(FarmConfig(), None, object(), add_task(agent={"command": "go"}))
