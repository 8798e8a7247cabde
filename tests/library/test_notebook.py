"""`envfarm.run` and `Env` in a real Jupyter kernel, whose loop is always running."""

import json
import os
from pathlib import Path

import pytest

from overlay_stack import run_over
from support import ROOT, read_rows, write_files

pytestmark = [pytest.mark.slow, pytest.mark.vm, pytest.mark.usefixtures("farm")]

JUPYTER = ["ipykernel>=7,<8", "jupyter_client>=8,<9"]
EVALUATE = """
import asyncio, envfarm
asyncio.get_running_loop()

class Half(envfarm.Grader):
    async def grade(self, attempt):
        return envfarm.Score(value=0.5)

task = envfarm.Task(name="t", instruction="Go.", graders=[Half()])
print(envfarm.run({"tasks": [task], "policy": "noop"}).summary["results"][0]["reward_mean"])
"""
SLOW = '{"tasks": [task], "policy": "script:calls.jsonl", "out": "slow"}'
AGAIN = f"""
config = {SLOW}
print(envfarm.run(config | {{"limits": {{"seconds": 7}}}}, out="again").status)
"""
STEP = """
async with envfarm.Env() as env:
    print((await (await env.reset(task)).grade()).reward)
with envfarm.BlockingEnv() as env:
    print(env.reset(task).grade().reward)
"""
TRAIN = f"""
import logging, os, tomllib, torch, transformers

def state():
    level = logging.getLogger("transformers").level
    bars = transformers.logging.is_progress_bar_enabled()
    return level, bars, torch.get_num_threads(), torch.get_rng_state().tolist()

torch.set_num_threads(2)
before = state()
config = tomllib.loads(open("{ROOT}/tasks/demo.toml").read())
config["midtrain"]["data"] = ["{ROOT}/tasks/bugfix.py:transcripts"]
config["train"] |= {{"steps": 2, "groups_per_step": 2}}
tasks = envfarm.TaskSet.load("{ROOT}/tasks/bugfix.py:train")
config |= {{"tasks": tasks[:8], "heldout": {{"tasks": tasks[8:10]}}, "out": "trained"}}
envfarm.run(config)  # INTERRUPT
"""
RESUME = """
print(envfarm.run(config, resume=True).summary["training"]["steps"], state() == before)
"""


def test_a_notebook_evaluates_interrupts_steps_and_trains(tmp_path, monkeypatch):
    write_files(tmp_path, {"calls.jsonl": '{"tool": "shell", "args": {"command": "sleep 500"}}'})
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    cells = [EVALUATE, f"envfarm.run({SLOW})  # INTERRUPT", AGAIN, STEP, TRAIN, RESUME]
    driver = Path(__file__).with_name("notebook.py")
    outcomes = json.loads(run_over("jupyter", JUPYTER, driver, *cells, cwd=tmp_path))
    evaluated, interrupted, again, _, _, trained = outcomes
    errors = [None, "KeyboardInterrupt: ", None, None, "KeyboardInterrupt: ", None]
    assert [outcome["error"] for outcome in outcomes] == errors
    printed = ["0.5\n", "", "finished\n", "0.5\n0.5\n", "", "2 True\n"]
    assert [outcome["stdout"] for outcome in outcomes] == printed
    assert not any(outcome["children"] or outcome["displays"] for outcome in outcomes)
    assert not any("\x1b" in outcome["stderr"] for outcome in outcomes)
    assert "backend: " in evaluated["stderr"] and "mean reward  0.500" in evaluated["stderr"]
    assert "Run interrupted" in interrupted["stderr"]
    assert json.loads((tmp_path / "slow/run.json").read_text())["status"] == "interrupted"
    assert "1 VM open\r" in again["stderr"]
    assert "step 2" in trained["stderr"]
    assert [row["step"] for row in read_rows(tmp_path / "trained/metrics.jsonl")] == [1, 2]
