"""Background commands, on a VM and in a sandbox."""

import re

import pytest

from envfarm.episode import Stop
from envfarm.guest.jobs import MOST_KEPT, MOST_RUNNING
from envfarm.harness.tool import MAX_OUTPUT_CHARS
from envfarm.policy.protocol import Call
from harness.calling import caller
from support import add_task, run_episode, shell, until

pytestmark = pytest.mark.vm


@pytest.fixture(params=["farm", "sandboxes"])
async def machine(request, farm, sandboxes):
    chosen = farm if request.param == "farm" else sandboxes
    async with chosen.restore(await chosen.snapshot("python")) as vm:
        yield vm


@pytest.fixture
async def sandbox(sandboxes):
    async with sandboxes.restore(await sandboxes.snapshot("python")) as vm:
        yield vm


async def test_each_poll_gives_what_is_new_and_at_last_the_exit_code(machine):
    call = caller(machine)
    await call("shell", command="mkfifo up go")
    script = "echo one; echo >up; read <go; echo two >&2; cat; exit 3"
    assert await call("shell", command=script, background=True, timeout=0.001) == (
        "Started job 1. poll_job(job=1) shows its output, and stop_job(job=1) ends it."
    )
    await call("shell", command="read <up")
    assert await call("poll_job", job=1) == "one\n[Job 1 is running.]"
    assert await call("poll_job", job=1, wait=0.3) == "[No new output. Job 1 is running.]"
    await call("shell", command="echo >go")
    assert await call("poll_job", job=1, wait=500) == "two\n[Job 1 ended with exit code 3.]"
    assert await call("stop_job", job=1) == "[No new output. Job 1 ended with exit code 3.]"
    assert await call("poll_job", job=2) == "Error: there is no such job. The jobs are 1."


async def test_a_stop_ends_all_that_the_job_started_and_no_other(machine):
    call = caller(machine)
    for command in ("(setsid sleep 501 &); sleep 502", "sleep 503 &", "exec sleep 504"):
        await call("shell", command=command, background=True)
    await call("shell", command="until [ $(pgrep -cx sleep) = 4 ]; do :; done")
    assert "0, and processes that it started are running" in await call("poll_job", job=2, wait=99)
    for job in (1, 2):
        assert await call("stop_job", job=job) == f"[No new output. Job {job} was stopped.]"
    assert (await call("shell", command="pgrep -ax sleep")).split()[1:] == ["sleep", "504"]


async def test_output_and_the_number_of_jobs_are_bounded(sandbox):
    call = caller(sandbox)
    await call("shell", command="seq 1000000", background=True)
    output = await call("poll_job", job=1, wait=99)
    assert output.startswith("1\n2\n") and "\n1000000\n[Job 1 ended" in output
    assert "bytes cut" in output and len(output) < MAX_OUTPUT_CHARS + 100
    for job in range(2, MOST_KEPT + 2):
        await call("shell", command=":", background=True)
        await call("poll_job", job=job, wait=99)
    assert "no such job" in await call("poll_job", job=1)
    for _ in range(MOST_RUNNING):
        assert "Started" in await call("shell", command="sleep 500", background=True)
    assert "Stop one first" in await call("shell", command=":", background=True)
    await call("stop_job", job=MOST_KEPT + 2)
    assert "Started" in await call("shell", command=":", background=True)


async def test_a_job_runs_between_calls_and_its_output_outlasts_hibernation(farm):
    async with farm.restore(await farm.snapshot(add_task(user="nobody"))) as vm:
        call = caller(vm)
        await call("shell", command="sleep 0.5; id -un >/dev/stdout", background=True)
        await until(lambda: farm.census().parked)
        vm.link.residence.evict()
        await until(lambda: farm.census().hibernated)
        assert await call("poll_job", job=1) == "nobody\n[Job 1 ended with exit code 0.]"


async def test_waiting_counts_against_the_time_limit(sandboxes):
    calls = shell("sleep 500", background=True), Call("poll_job", {"job": 1, "wait": 500})
    episode = await run_episode(sandboxes, add_task(time_limit=0.5), *calls)
    assert (episode.stop, episode.reward) == (Stop.TIME_LIMIT, 0)


async def test_a_job_needs_no_bash(sandbox):
    call = caller(sandbox)
    await call("shell", command="rm /usr/bin/bash")
    await call("shell", command='echo "$0"', background=True)
    assert await call("poll_job", job=1, wait=99) == "sh\n[Job 1 ended with exit code 0.]"


async def test_with_no_tool_to_poll_it_a_command_logs_to_a_file(sandbox):
    call = caller(sandbox, tools=["shell"])
    started = await call("shell", command='echo "it\'s up"; sleep 500', background=True)
    pid, log = re.fullmatch(r"Started process (\d+)\. .* to (\S+)\.\n", started).groups()
    check = f"until [ -s {log} ]; do :; done; kill -0 {pid} && cat {log}"
    assert await call("shell", command=check) == "it's up\n"
