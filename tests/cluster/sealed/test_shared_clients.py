"""Policies without weights and the judges on two real Ray nodes, and pools that cannot start."""

# ruff: noqa: F811

import asyncio
import json

import pytest

from agents.puppets import FIX as FIX_COMMAND
from agents.puppets import PROGRAM
from api.chat_server import FIX, SUBMIT, calling
from api.conftest import no_real_server, server  # noqa: F401
from judge.mock_server import agree, completion
from support import ADD_TOML, add_task_folder, envfarm, read_rows
from trainer.tiny import save_model

pytestmark = pytest.mark.usefixtures("farm")

KEY = "sk-very-secret-key"
RUBRIC = '[[graders]]\ntype = "rubric"\ncriteria = [{ text = "It adds." }]\n'
PLUGIN = """import os
from envfarm.policy.scripted import ScriptPolicy

class Far:
    def __init__(self, argument, sampling):
        self.script, self.sampling = argument, sampling

    def check(self, task):
        pass

    async def open(self):
        assert "OPENAI_API_KEY" not in os.environ
        self.converse = ScriptPolicy(self.script, self.sampling).converse

    async def close(self):
        pass
"""


@pytest.fixture(scope="module")
def nodes(shared_cluster):
    shared_cluster.start({"vms": 1})
    return shared_cluster


async def run(nodes, folder, policy, *settings, flags=()):
    settings = [f"cluster.address={nodes.address}", "cluster.hosts={vms=1}", *settings]
    flags = ["--tasks", "add", "--policy", policy, "--out", "run", *flags]
    flags += [f"--set={setting}" for setting in settings]
    result = await asyncio.to_thread(envfarm, "run", *flags, cwd=folder, OPENAI_API_KEY=KEY)
    print(result.stderr)
    assert "Traceback" not in result.stderr
    return result


async def test_a_budget_and_a_judge_are_shared_and_survive_a_resume(nodes, server, tmp_path):
    add_task_folder(tmp_path / "add", ADD_TOML + RUBRIC)
    server.answer = lambda request: calling(FIX, SUBMIT) if "tools" in request else agree(request)
    settings = ["group_size=4", "concurrency=1", "models.judge.spec=openai:judge"]

    first = await run(nodes, tmp_path, "openai:tiny", *settings, "sampling.api.budget_tokens=20")
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert first.returncode == 0 and "budget_tokens (20) is spent" in record["stop_reason"]
    assert len(read_rows(tmp_path / "run/episodes.jsonl")) == 2

    more = [*settings, "sampling.api.budget_tokens=1000"]
    assert (await run(nodes, tmp_path, "openai:tiny", *more, flags=["--resume"])).returncode == 0
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert [row["reward"] for row in read_rows(tmp_path / "run/episodes.jsonl")] == [1] * 4
    asked = [request["model"] for request in server.requests]
    assert record["policy_usage"]["requests"] == asked.count("tiny") == 4
    assert record["policy_usage"]["prompt_tokens"] == 4 * 7
    assert record["model_usage"]["judge"]["requests"] == asked.count("judge") > 0
    assert {http.headers["Authorization"] for http in server.http} == {f"Bearer {KEY}"}
    files = [*tmp_path.rglob("*"), *nodes._sockets.glob("session_latest/logs/**/*")]
    assert not [file for file in files if file.is_file() and KEY.encode() in file.read_bytes()]


async def test_an_agent_program_is_answered_from_the_pool(nodes, server, tmp_path):
    add_task_folder(tmp_path / "add", ADD_TOML)
    (tmp_path / "add/workspace/agent.py").write_text(PROGRAM)
    server.script = [completion(f"{FIX_COMMAND} && echo mended"), completion("done")]
    result = await run(nodes, tmp_path, "openai:tiny", "harness.agent.command=python3 agent.py")
    [row] = read_rows(tmp_path / "run/episodes.jsonl")
    assert (result.returncode, row["reward"], row["turns"]) == (0, 1, 2)


@pytest.mark.parametrize("kind", ["script", "far.py:Far"])
async def test_a_script_runs_in_the_host_and_a_plugin_in_a_pool(nodes, tmp_path, kind):
    add_task_folder(tmp_path / "add", ADD_TOML)
    (tmp_path / "far.py").write_text(PLUGIN)
    script = tmp_path / "calls.jsonl"
    script.write_text(json.dumps({"tool": "shell", "args": {"command": FIX_COMMAND}}))
    pools = 'cluster.pools=[{name="eu", resources={vms=1}}]'
    result = await run(nodes, tmp_path, f"{kind}:{script}", pools)
    [row] = read_rows(tmp_path / "run/episodes.jsonl")
    assert (result.returncode, row["reward"]) == (0, 1)
    assert ("cluster.pools is not used" in result.stderr) == (kind == "script")


@pytest.mark.parametrize(
    ("pools", "message"),
    [
        ("[]", "error: cannot load model {model}"),
        ('[{name="eu", resources={vms=1}}]', "error: cluster.pools: eu: cannot load model {model}"),
        (
            '[{name="eu", resources={GPU=8}}]',
            "eu: no node of the cluster has the resources GPU = 8",
        ),
    ],
)
async def test_a_pool_that_cannot_start_is_bad_input(nodes, tmp_path, pools, message):
    add_task_folder(tmp_path / "add", ADD_TOML)
    model = save_model(tmp_path / "model", "llama")
    (tmp_path / "model/model.safetensors").write_bytes(b"cut short")
    settings = [f"cluster.pools={pools}", "cluster.outage_seconds=3"]
    result = await run(nodes, tmp_path, "hf:model", *settings)
    assert result.returncode == 2 and message.format(model=model) in result.stderr
    assert not (tmp_path / "run").exists()
