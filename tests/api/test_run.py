"""`envfarm run --policy openai:MODEL` from the outside."""

import asyncio
import json
import socket

import pytest

from api.chat_server import FIX, SUBMIT, calling, wire_call
from judge.mock_server import failure
from support import add_task_folder, envfarm, read_rows

pytestmark = [pytest.mark.vm, pytest.mark.usefixtures("sandboxes")]

KEY = "sk-local/0123456789abcdef"
PRICES = ["sampling.api.prompt_price=2", "sampling.api.completion_price=10"]


async def run(folder, *assignments, tasks=1, **environment):
    for number in range(tasks):
        add_task_folder(folder / f"tasks/add-{number}")
    flags = ["--tasks", "tasks", "--policy", "openai:tiny", "--backend", "process", "--out", "out"]
    flags += [part for each in assignments for part in ("--set", each)]
    result = await asyncio.to_thread(
        envfarm, "run", *flags, cwd=folder, OPENAI_API_KEY=KEY, **environment
    )
    stored = b"".join(path.read_bytes() for path in folder.glob("out/**/*.*")).decode()
    assert "sk-local" not in result.stdout + result.stderr + stored
    assert "Traceback" not in result.stderr
    return result


def facts(folder):
    return json.loads((folder / "out/run.json").read_text())


async def test_a_run_has_its_totals_and_never_the_key(tmp_path, server):
    cached = {"prompt_tokens_details": {"cached_tokens": 400}}
    server.script = [
        failure(500, f"Failed to parse tool call from {KEY}", failed_generation=KEY),
        calling(wire_call("shell", {"command": f"echo {KEY}; env"}), FIX, reasoning=KEY),
        calling(SUBMIT, tokens=(1000, 100), usage=cached),
    ]
    result = await run(tmp_path, *PRICES)
    assert result.returncode == 0, result.stderr
    assert server.http[0].headers["Authorization"] == f"Bearer {KEY}"
    assert [row["reward"] for row in read_rows(tmp_path / "out/episodes.jsonl")] == [1]
    usage = facts(tmp_path)["policy_usage"]
    assert (usage["requests"], usage["cached_tokens"], usage["estimated"]) == (3, 400, 1)
    cost = (2 * usage["prompt_tokens"] + 10 * usage["completion_tokens"]) / 1e6
    assert usage["cost"] == cost and facts(tmp_path)["status"] == "finished"
    assert f"{usage['prompt_tokens']:,} prompt tokens (400 cached)" in result.stdout
    assert f"cost {cost:.4f}" in result.stdout


@pytest.mark.parametrize(("budget", "kept"), [(650, 3), (1, 0)])
async def test_a_budget_keeps_what_was_finished_and_blames_nothing(tmp_path, server, budget, kept):
    def answer(request):
        return calling(SUBMIT if len(request["messages"]) > 2 else FIX, tokens=(90, 10))

    server.answer = answer
    settings = ["group_size=4", "concurrency=1", "errors.budget=0"]
    result = await run(tmp_path, *settings, f"sampling.api.budget_tokens={budget}", tasks=5)
    assert result.returncode == 0, result.stderr
    rows = read_rows(tmp_path / "out/episodes.jsonl")
    assert [(row["status"], row["reward"]) for row in rows] == [("finished", 1)] * kept
    assert len(server.requests) == 2 * kept + 1
    reason = f"sampling.api.budget_tokens ({budget}) is spent"
    assert (facts(tmp_path)["status"], facts(tmp_path)["stop_reason"]) == ("stopped", reason)
    assert f"Stopped early: {reason}" in result.stdout and "Run stopped" in result.stdout


@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "401: check OPENAI_API_KEY"), (404, "404: no [hidden]; check the model's name")],
)
async def test_a_wrong_key_or_model_ends_the_run_at_once(tmp_path, server, status, message):
    server.answer = lambda request: failure(status, f"no {KEY}")
    result = await run(tmp_path, "concurrency=2", "errors.budget=1", tasks=20)
    assert (result.returncode, result.stdout) == (2, "") and len(server.requests) <= 4
    assert message in result.stderr.splitlines()[-1] and result.stderr.count("answered") == 1
    assert not (tmp_path / "out").exists()


async def test_a_key_that_stops_working_keeps_the_run(tmp_path, server):
    server.script, server.answer = [calling(FIX, SUBMIT)], lambda request: failure(401)
    result = await run(tmp_path, "concurrency=1", "errors.retries=0", tasks=2)
    assert result.returncode == 1 and "over errors.budget" in result.stderr
    assert {row["reward"] for row in read_rows(tmp_path / "out/episodes.jsonl")} == {1, None}
    assert facts(tmp_path)["policy_usage"]["requests"] == 2


async def test_a_wrong_url_is_found_before_any_vm_boots(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        result = await run(tmp_path, OPENAI_BASE_URL=url, ENVFARM_HOME=tmp_path / "home")
    assert result.returncode == 2 and "cannot be reached" in result.stderr
    assert not (tmp_path / "home").exists() and not (tmp_path / "out").exists()
