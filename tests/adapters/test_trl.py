"""The TRL adapter: as GRPOTrainer calls it, and under the real one."""

import asyncio
import inspect
import json
import signal
from typing import Literal

import pytest
from pydantic import Field

from envfarm import InputError, Tool
from envfarm.adapters.trl import TrlEnv
from envfarm.adapters.trl_tools import method_for
from envfarm.errors import ErrorBudgetExceeded
from envfarm.harness.tool_set import BUILT_IN, schema_of
from leaks import vmms
from overlay_stack import run_over
from support import FIXED, ROOT, add_task, envfarm, plugin

PROCESS = {"farm": {"backend": "process"}}
FIX = {"path": "calc.py", "content": FIXED}
TRL = ["--no-deps", "trl==1.20.0"]


class Deploy(Tool):
    """Deploy some services."""

    name = "deploy"
    stage: Literal["test", "live"] = Field(description="Where to.")
    services: list[str]
    limit: int | None = None

    async def run(self, context):
        return "Deployed."


def reset(env, rows):
    rollouts = [env.factories[row["environment"]]() for row in rows]
    for rollout, row in zip(rollouts, rows, strict=True):
        assert rollout.reset(**row) is None
    return rollouts


@pytest.mark.heavy
def test_transformers_derives_each_tools_own_schema_from_its_method():
    from transformers.utils import get_json_schema

    for schema in map(schema_of, [*BUILT_IN.values(), Deploy]):
        method = type("Rollout", (), {"tool": method_for(schema)})().tool
        ours, derived = schema["function"], get_json_schema(method)["function"]
        assert (derived["name"], derived["description"]) == (ours["name"], ours["description"])
        assert derived["parameters"].get("required") == ours["parameters"].get("required")
        arguments = derived["parameters"]["properties"]
        assert list(arguments) == list(ours["parameters"]["properties"])
        for key, part in ours["parameters"]["properties"].items():
            for fact in {"type", "enum", "items", "description"} & part.keys():
                assert arguments[key][fact] == part[fact]
    assert arguments["limit"] == {"type": "integer", "nullable": True, "description": "limit"}


@pytest.mark.parametrize(("name", "argument"), [("reset", "a"), ("_a", "a"), ("a", "from")])
def test_a_tool_that_trl_could_not_call_is_refused(name, argument):
    function = {"name": name, "description": "", "parameters": {"properties": {argument: {}}}}
    with pytest.raises(InputError, match="TRL cannot"):
        method_for({"function": function})


@pytest.mark.vm
@pytest.mark.usefixtures("sandboxes")
async def test_each_rollout_has_its_tasks_tools_and_each_group_its_rewards():
    tasks = [add_task(tools=["write_file"], workdir="/src"), add_task(plugin("LongestDiffWins"))]
    with TrlEnv(PROCESS) as env:
        [first], [second] = env.dataset(tasks[:1]), env.dataset(tasks[1:])
        assert "/src" in first["prompt"][0]["content"]
        assert first["prompt"][1] == {"role": "user", "content": "Fix add."}
        for stale in ({"task": "another"}, {"task_index": 2}):
            with pytest.raises(InputError, match="not from this TrlEnv"):
                reset(env, [first | stale])
        rollouts = reset(env, [first, first, second, second])
        members = inspect.getmembers(type(rollouts[0]), inspect.isfunction)
        assert [name for name, _ in members if name[0] != "_"] == ["reset", "submit", "write_file"]
        outputs = await asyncio.gather(
            rollouts[0].write_file(**FIX),
            rollouts[0].submit(),
            rollouts[1].write_file(self="calc.py"),
            rollouts[3].write_file(path="a", content="b"),
        )
        assert outputs[1] == "Submitted." and "Usage: write_file(" in outputs[2]
        assert env.reward(environments=[*rollouts, "another's"], prompts=[]) == [1, 0, 0, 1, None]


@pytest.mark.vm
async def test_a_fault_gives_none_until_the_error_budget_is_spent(farm):
    with TrlEnv({"errors": {"budget": 0.01, "retries": 0}}) as env:
        good, bad = env.dataset([add_task(plugin("Fixed")), add_task(setup="exit 1")])
        [killed] = reset(env, [good])
        await killed.list_dir(path=".")
        for vmm in vmms():
            vmm.send_signal(signal.SIGKILL)
        logged = {}
        rewards = env.reward([killed, *reset(env, [good])], log_metric=logged.__setitem__)
        assert (rewards, logged) == ([None, 1], {"envfarm/error_share": 0.5})
        with pytest.raises(ErrorBudgetExceeded, match=r"2 of 3 .* cannot start an episode"):
            env.reward(reset(env, [bad]))


@pytest.mark.slow
@pytest.mark.vm
@pytest.mark.usefixtures("farm")
def test_the_real_grpo_trainer_trains_through_vms(tmp_path):
    from safetensors.torch import load_file

    made = envfarm("midtrain", ROOT / "tasks/demo.toml")
    assert made.returncode == 0, made.stderr
    model, example = made.stdout.strip(), ROOT / "examples/trl/train.py"
    run_over("trl", TRL, example, model, "--steps", 3, "--out", "out", cwd=tmp_path)
    history = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"]
    steps = [row for row in history if "reward" in row]
    assert len(steps) == 3
    for row in steps:
        assert row["tools/call_frequency"] > 2 and row["envfarm/error_share"] == 0
        assert 0 < row["reward"] < 1 and row["frac_reward_zero_std"] < 1 and row["grad_norm"] > 0
    before, after = (load_file(f"{path}/model.safetensors") for path in (model, tmp_path / "out"))
    assert before.keys() == after.keys()
    assert sum(not before[key].equal(after[key]) for key in before) > len(before) / 2
