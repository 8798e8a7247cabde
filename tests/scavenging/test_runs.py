"""`envfarm run` with `sampling.yield_to`."""

import asyncio
import signal

import pytest

from envfarm.config import RunConfig
from envfarm.controller.plan import begin_plan
from envfarm.controller.progress import Progress
from envfarm.controller.run import execute
from envfarm.errors import InputError
from envfarm.runs.writer import RunWriter
from scavenging.live import live
from support import ENVFARM, add_task_folder, read_rows, until

pytestmark = pytest.mark.vm

TRAIN = {"train": {}, "group_size": 2}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"policy": "noop"}, "policy noop cannot yield; hf:, vllm: and sglang: can"),
        ({"cluster": {"address": "local"}}, "a run on a cluster cannot yield"),
        (TRAIN, "the server uses an engine on port {port}, and training would replace its weights"),
    ],
)
async def test_what_cannot_yield_is_refused_and_leaves_nothing(settings, cause, model, tmp_path):
    async with live() as engine, live(f"vllm:http://localhost:{engine.port}") as server:
        tasks = str(add_task_folder(tmp_path / "add"))
        sampling = {"yield_to": server.url, "engine": {"model": model}}
        config = {"tasks": tasks, "policy": f"vllm:{engine.url}", "sampling": sampling}
        config = RunConfig.model_validate(config | settings)
        cause = f"sampling.yield_to: {cause.format(port=engine.port)}"
        with pytest.raises(InputError, match=cause):
            await execute(*begin_plan(config), RunWriter(tmp_path / "run", config), Progress())
    assert not (tmp_path / "run").exists()


async def test_training_waits_for_the_server_and_ctrl_c_does_not(model, tmp_path):
    out, metrics = tmp_path / "run", tmp_path / "run/metrics.jsonl"
    argv = [*ENVFARM, "run", "--tasks", add_task_folder(tmp_path / "add"), "--out", out]
    argv += ["--policy", f"hf:{model}", "--backend", "process", "--group-size", "2"]
    settings = "limits.turns=1 limits.summaries=0 sampling.turn_tokens=4 sampling.threads=1"
    settings += " train.threads=1 train.groups_per_step=1 train.steps=100000"
    async with live() as server:
        for setting in [*settings.split(), f"sampling.yield_to={server.url}"]:
            argv += ["--set", setting]
        run = await asyncio.create_subprocess_exec(*argv, stderr=asyncio.subprocess.PIPE)

        async def steps_once_it_yields():
            # It is shown only after seconds in which no step was logged.
            await run.stderr.readuntil(b"scavenging (yielding")
            return len(read_rows(metrics))

        try:
            async with asyncio.timeout(300):
                await run.stderr.readuntil(b"step 1/")
                async with server.request():
                    steps = await steps_once_it_yields()
                    await asyncio.sleep(0.5)
                    assert len(read_rows(metrics)) == steps
                await until(lambda: len(read_rows(metrics)) > steps + 2)
                async with server.request():
                    await asyncio.sleep(0.5)
                    run.send_signal(signal.SIGINT)
                    _, said = await run.communicate()
        finally:
            if run.returncode is None:
                run.kill()
                await run.communicate()
    assert run.returncode == 130 and b"yielded for" in said
    assert {(row["error"], row["retries"]) for row in read_rows(out / "episodes.jsonl")} == {
        (None, 0)
    }
