"""The real commands and the official client, with real models and graded tasks in the farm."""

import asyncio
import json

import pytest

from envfarm.runs.handover import standing
from envfarm.runs.releases import Stage
from json_support import read_json_output
from release.rig import (
    KEY,
    evaluation_files,
    fate,
    models_in,
    server,
    serves_everyone,
    users,
    verdicts,
)
from support import envfarm, until, write_files

pytestmark = [pytest.mark.vm, pytest.mark.heavy, pytest.mark.usefixtures("sandboxes")]

SMALL = """test_route = false
share = 0.5
requests = 20
raters = 20
margin = 0.15
error_margin = 0.3
slowdown = 3
tail = 0.5
"""
# The limits on errors and latency are the defaults.
FULL = """mirror = 1
share = 0.5
requests = 200
raters = 50
margin = 0.15
"""


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("backend", "tasks", "gates"),
    [("process", 20, SMALL), pytest.param("auto", 24, FULL, marks=pytest.mark.slow)],
    ids=["small", "full"],
)
async def test_damaged_is_stopped_better_is_promoted_and_slow_is_rolled_back(
    models, tmp_path, monkeypatch, backend, tasks, gates
):
    monkeypatch.setenv("ENVFARM_API_KEY", KEY)
    folder = tmp_path / "my releases"
    config = f'policy = "hf:{models.current}"\nsampling.threads = 1\n'
    config += f'[release]\ndir = "my releases"\nevaluation = "heldout.toml"\n{gates}'
    write_files(tmp_path, evaluation_files(tasks, backend) | {"serve.toml": config})

    async def submit(model):
        result = await asyncio.to_thread(envfarm, "release", "submit", folder, model, "--json")
        return read_json_output(result)["candidate"]

    def pause():
        """Evaluations give way to the server, so on a busy machine they need gaps."""
        return 2 * bool(standing(folder).at(Stage.EVALUATING))

    async with server(tmp_path) as client, users(client, pause=pause) as before:
        damaged = await fate(folder, await submit(models.damaged))
        baseline = (folder / "candidates/base/evaluation/run.json").read_bytes()
        promoted = await fate(folder, better := await submit(models.better))
        slow = await submit(models.slow)
        await until((run := folder / "candidates" / slow / "evaluation/run.json").exists)
        await serves_everyone(client, better)
    # The server has been killed.
    was_interrupted = json.loads(run.read_text())["status"] == "running"
    async with server(tmp_path) as client, users(client, pause=pause) as after:
        rolled_back = await fate(folder, slow)
        await serves_everyone(client, better)

    errors = "pass" if gates == SMALL else "noted"
    held_out = {"held-out reward": "fail", "error rate": errors, "time per token": "noted"}
    assert (damaged.stage, verdicts(damaged)) == (Stage.REJECTED, held_out)
    assert (damaged.evidence[0].candidate, damaged.evidence[0].current) == (0, 0.5)
    assert promoted.stage is Stage.PROMOTED and set(verdicts(promoted).values()) == {"pass"}
    failed = {measure for measure, verdict in verdicts(rolled_back).items() if verdict == "fail"}
    assert rolled_back.stage is Stage.ROLLED_BACK and failed and all("time" in f for f in failed)
    assert models_in(before) == {"base", better}
    # The test route, where there is one, stops the slow one before any user meets it.
    assert models_in(after) == ({better, slow} if gates == SMALL else {better})

    assert (folder / "candidates/base/evaluation/run.json").read_bytes() == baseline
    assert len(json.loads(run.read_text()).get("resumes", [])) == was_interrupted
    assert not any(
        KEY.encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file()
    )
    shown = envfarm("release", "status", folder).stdout
    assert "fail  held-out reward: 0 " in shown and shown.endswith(f"Current: {better}\n")
    print(shown, sum(map(len, [*before.values(), *after.values()])), "requests")
