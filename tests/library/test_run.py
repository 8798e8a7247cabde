"""`envfarm.run`."""

import json
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import envfarm
from envfarm import EnvfarmError, InputError, TaskSet
from leaks import is_alive, vmms
from support import add_task, add_task_folder, plugin, read_rows, wait_for, write_files
from support import envfarm as cli

PROCESS = {"policy": "oracle", "farm": {"backend": "process"}}
NEEDS_THE_FIX = plugin("Fixed", needs="a + b")
MAKER = """from envfarm import Task

def make():
    grader = {"type": "diff", "max_files": 1}
    yield Task(name=NAME, instruction="Go.", solution={"a": "b"}, graders=[grader])
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def process_state():
    logger = logging.getLogger("envfarm")
    return (
        (logger.level, logger.propagate, logger.handlers[:], logging.root.handlers[:]),
        [signal.getsignal(number) for number in signal.valid_signals()],
        (sys.stdout, sys.stderr, os.readlink("/proc/self/fd/1"), os.getcwd(), dict(os.environ)),
        sys.path[:],
    )


def rewards(result):
    return {row["task"]: row["reward"] for row in read_rows(result.path / "episodes.jsonl")}


@pytest.mark.vm
@pytest.mark.usefixtures("sandboxes")
class TestRuns:
    def test_a_file_gives_what_the_command_prints(self, tmp_path, capsys):
        add_task_folder(tmp_path / "my runs/add")
        config = 'tasks = "add"\npolicy = "oracle"\nfarm.backend = "process"'
        write_files(tmp_path, {"my runs/run.toml": config})
        result = envfarm.run("my runs/run.toml", out="out")
        assert (result.path, result.status) == (tmp_path / "out", "finished")
        assert rewards(result) == {"add": 1}
        shown = capsys.readouterr()
        assert shown.out == "" and "backend: " in shown.err and "mean reward  1.000" in shown.err
        again = cli("run", "my runs/run.toml", "--out", "out", "--resume", "--json", cwd=tmp_path)
        assert json.loads(again.stdout) == result.summary

    async def test_it_runs_twice_in_a_loop_reads_files_afresh_and_changes_nothing(self, tmp_path):
        before = process_state()
        for name in ("first", "the second"):
            (tmp_path / "maker.py").write_text(MAKER.replace("NAME", repr(name)))
            assert rewards(envfarm.run(PROCESS | {"tasks": "maker.py:make"})) == {name: 1}
        assert process_state() == before

    def test_two_threads_run_at_once(self, capsys):
        before = process_state()
        configs = [PROCESS | {"tasks": add_task(NEEDS_THE_FIX, name=name)} for name in "ab"]
        with ThreadPoolExecutor(2) as pool:
            assert list(map(rewards, pool.map(envfarm.run, configs))) == [{"a": 1}, {"b": 1}]
        assert process_state() == before
        assert capsys.readouterr().err.count("backend: ") == 2

    def test_task_objects_are_saved_for_resume_and_regrade(self, tmp_path):
        env = {"A": "1", "B": "2"}
        tasks = TaskSet.generate(lambda n, _: add_task(name=f"add-{n}", env=env), 2)
        config = PROCESS | {"tasks": tasks, "out": tmp_path / "out"}
        result = envfarm.run(config)
        assert list(TaskSet.load(result.path / "tasks.jsonl")) == list(tasks)
        equal = [add_task(name=task.name, env=dict(reversed(env.items()))) for task in tasks]
        assert envfarm.run(config | {"tasks": equal}, resume=True).summary == result.summary
        assert json.loads(cli("regrade", result.path, "--json").stdout)["compared"] == 2
        kept = []
        for change, resume, cause in [
            ({}, False, "already holds a run; pass resume=True"),
            ({"tasks": tasks[:1]}, True, "holds other tasks than these"),
            ({"tasks": [tasks[0], add_task(name="add-1")]}, True, "holds other tasks than these"),
            ({"seed": 1}, True, "seed was 0, and is now 1"),
        ]:
            with pytest.raises(InputError, match=cause) as caught:
                envfarm.run(config | change, resume=resume)
            # As a notebook does. The run's lock must not be held by it.
            kept.append(caught)
        assert envfarm.run(config, resume=True).status == "finished"

    def test_each_part_of_a_mix_may_be_objects_or_a_path(self, tmp_path):
        add_task_folder(tmp_path / "add")
        tasks = [add_task(NEEDS_THE_FIX, name=name, tags=[name]) for name in "ab"]
        result = envfarm.run(PROCESS | {"mix": [{"tasks": "add"}, {"tasks": tasks, "tags": ["b"]}]})
        assert rewards(result) == {"add": 1, "b": 1}
        assert list(TaskSet.load(result.path / "mix-1.jsonl")) == tasks

    def test_a_run_that_fails_raises(self):
        task = add_task(plugin("Faulty", fault="raise"))
        with pytest.raises(EnvfarmError, match="KeyError"):
            envfarm.run(PROCESS | {"tasks": [task], "errors": {"retries": 0}})

    def test_a_script_needs_no_guard_even_with_a_grader_of_its_own(self, tmp_path):
        script = f"""import envfarm
print("top")

class Half(envfarm.Grader):
    async def grade(self, attempt):
        return envfarm.Score(value=0.5)

task = envfarm.Task(name="t", instruction="Go.", solution={{"a": "b"}}, graders=[Half()])
print(envfarm.run({PROCESS} | {{"tasks": [task]}}).summary["results"][0]["reward_mean"])
"""
        write_files(tmp_path, {"script.py": script})
        assert cli(program=[sys.executable, "script.py"]).stdout == "top\n0.5\n"

    @pytest.mark.parametrize("call", ["run()", "asyncio.run(in_a_loop())"])
    def test_ctrl_c_stops_it_in_good_order(self, tmp_path, call):
        add_task_folder(tmp_path / "add")
        config = PROCESS | {"tasks": "add", "policy": "script:slow.jsonl", "out": "out"}
        script = f"""import asyncio, envfarm, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
def run(): envfarm.run({config})
async def in_a_loop(): run()
try:
    {call}
except KeyboardInterrupt:
    print("interrupted", flush=True)
    input()
"""
        slow = '{"tool": "shell", "args": {"command": "sleep 500"}}'
        write_files(tmp_path, {"script.py": script, "slow.jsonl": slow})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "script.py"], **pipes) as process:
            started = wait_for(lambda: vmms(process.pid))
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline() == "interrupted\n"
            assert not any(map(is_alive, started)) and vmms(process.pid) == []
            assert json.loads((tmp_path / "out/run.json").read_text())["status"] == "interrupted"
            process.communicate("\n")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({}, "tasks: required"),
        ({"tasks": "t", "policy": "noop", "group_sise": 2}, "config: group_sise: unknown key"),
        ({"tasks": "t", "policy": "noop", "limits": {"turns": "3"}}, "config: limits.turns"),
        ({"tasks": "t", "mix": [{"tasks": "u"}]}, "only one of them"),
        ({"tasks": "gone", "policy": "noop"}, "gone"),
        ({"tasks": [], "policy": "noop"}, "tasks: holds no tasks"),
        ({"tasks": ["add"], "policy": "noop"}, "gave a str, not an envfarm.Task"),
        ({"tasks": [add_task()] * 2, "policy": "noop"}, "taken by an earlier task"),
        ({"tasks": [add_task({"type": "nope"})], "policy": "noop"}, "unknown grader 'nope'"),
        ({1: 2}, "not a string"),
        ("gone.toml", "gone.toml"),
        (None, "should be a path or a mapping"),
    ],
)
def test_bad_input_raises_and_leaves_nothing(tmp_path, config, cause):
    before = process_state()
    with pytest.raises(InputError, match=cause):
        envfarm.run(config, out="out")
    assert process_state() == before and not list(tmp_path.iterdir())


def test_resuming_needs_a_directory():
    with pytest.raises(InputError, match="give `out`"):
        envfarm.run({"tasks": "t", "policy": "noop"}, resume=True)
