"""Whole evaluations, with Inspect's own tools and its mock model."""

import asyncio
import os
import shlex
import signal
from contextlib import suppress

import pytest
from inspect_ai import Task, eval_async
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log_async
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash, bash_session, text_editor
from inspect_ai.util import (
    ComposeConfig,
    OutputLimitExceededError,
    SandboxEnvironmentSpec,
    SandboxTimeoutError,
    SandboxUserUnsupportedError,
    sandbox,
)

from envfarm.adapters.inspect import EnvfarmConfig
from envfarm.adapters.inspect.sandbox import VmSandbox
from leaks import nothing_leaks, vmms

PROCESS = EnvfarmConfig(backend="process")
QEMU = EnvfarmConfig(backend="qemu")
ON_PROCESS = {"x-envfarm": {"backend": "process"}}


@pytest.fixture(autouse=True)
async def in_a_clean_folder(tmp_path, monkeypatch):
    """The loop goes on between evaluations, as a notebook's does."""
    monkeypatch.chdir(tmp_path)
    async with nothing_leaks():
        yield


@scorer(metrics=[mean()])
def forgiving():
    async def score(state, target):
        with suppress(Exception):
            return Score(value=float((await sandbox().exec(["true"])).success))
        return Score(value=0.0)

    return score


def doing(action, config=PROCESS, samples=None):
    """A task whose samples each await `action`."""

    @solver
    def act():
        async def solve(state, generate):
            state.metadata["result"] = await action()
            return state

        return solve

    spec = SandboxEnvironmentSpec("envfarm", config)
    return Task(samples or [Sample("-")], solver=act(), scorer=forgiving(), sandbox=spec)


def calling(tools, *calls, config=QEMU, before=()):
    outputs = [ModelOutput.for_tool_call("mockllm", *call) for call in calls]
    outputs.append(ModelOutput.from_content("mockllm", "Done."))
    for output in outputs:
        output.usage = ModelUsage()
    return Task(
        [Sample("-")],
        solver=[*before, use_tools(tools), generate()],
        scorer=forgiving(),
        sandbox=SandboxEnvironmentSpec("envfarm", config),
        model=get_model("mockllm/model", custom_outputs=outputs, memoize=False),
    )


async def run(*tasks, **options):
    logs = await eval_async(list(tasks), model="mockllm/model", log_dir="logs", **options)
    return [await read_eval_log_async(log.location) for log in logs]


async def results(*tasks, **options):
    logs = await run(*tasks, **options)
    assert [log.error and log.error.traceback for log in logs] == [None] * len(tasks)
    return [sample.metadata["result"] for log in logs for sample in log.samples]


def replies(log):
    return [message for message in log.samples[0].messages if message.role == "tool"]


async def sh(script, name=None):
    return (await sandbox(name).exec(["sh", "-c", script])).stdout


async def test_tasks_at_once_share_a_farm_and_each_sample_has_a_machine():
    together = asyncio.Barrier(4)

    async def look():
        await sh("echo $WHO >>seen")
        await together.wait()
        vm = sandbox().as_type(VmSandbox).vm
        return await sh("cat seen given made"), id(vm.origin.saved), id(vm.link.residence._budget)

    samples = [Sample("-", files={"given": f"{n}\n"}, setup="echo made >made") for n in range(2)]
    configs = [EnvfarmConfig(backend="qemu", env={"WHO": who}) for who in "ab"]
    found = await results(*(doing(look, config, samples) for config in configs), max_tasks=2)
    texts, snapshots, farms = zip(*found, strict=True)
    assert sorted(texts) == [f"{who}\n{n}\nmade\n" for who in "ab" for n in range(2)]
    assert len(set(snapshots)) == len(set(farms)) == 1


async def test_a_log_gives_its_config_back():
    config = EnvfarmConfig(backend="process", env={"A": "b"}, network=["host.internal:9"])
    [log] = await run(doing(lambda: sh("true"), config))
    assert log.status == "success" and log.eval.sandbox.config == config


async def test_compose_files_and_objects(tmp_path):
    service = {"image": "envfarm/python", "network_mode": "none", "working_dir": "/srv"}
    (tmp_path / "compose.yaml").write_text(
        "x-envfarm: {backend: process}\n"
        "services:\n  box:\n    image: envfarm/python\n    network_mode: none\n"
        "    command: sh -c 'sleep 1; echo $$WHO >/up; sleep 600'\n"
        "    environment: {WHO: '${SAMPLE_METADATA_WHO}'}\n"
        "    healthcheck: {test: [CMD, test, -s, /up]}\n"
    )
    samples = [Sample("-", metadata={"who": who}) for who in "ab"]
    in_a_file = doing(lambda: sh("cat /up", "box"), "compose.yaml", samples)
    compose = ComposeConfig.model_validate({"services": {"default": service}} | ON_PROCESS)
    assert await results(in_a_file) == ["a\n", "b\n"]
    assert await results(doing(lambda: sh("pwd"), compose)) == ["/srv\n"]


async def test_a_docker_task_runs_as_it_is_and_a_changed_dockerfile_is_built_again(tmp_path):
    for word in ("one", "two"):
        (tmp_path / "Dockerfile").write_text(f"FROM envfarm/python\nENV WORD={word}\n")
        task = doing(lambda: sh("echo $WORD"))
        task.sandbox = SandboxEnvironmentSpec("docker", "Dockerfile")
        assert await results(task, sandbox="envfarm") == [f"{word}\n"]


async def test_a_bad_config_ends_its_task_before_any_sample(tmp_path):
    (tmp_path / "envfarm.toml").write_text("memory = 512")
    [log] = await run(doing(lambda: sh("true"), "envfarm.toml"))
    assert log.status == "error" and not log.samples
    assert "envfarm.toml: memory: unknown key; did you mean" in log.error.message


async def test_output_limits_and_errors():
    async def check():
        assert len(await sh("head -c 10M /dev/zero")) == 10 << 20
        with pytest.raises(OutputLimitExceededError, match="10 MiB") as over:
            await sh("echo first; head -c 10M /dev/zero; echo last")
        assert over.value.truncated_output.startswith("first")
        assert over.value.truncated_output.endswith("last\n")
        assert await sh(r"printf 'a\377\r\n'") == "a\ufffd\r\n"
        with pytest.raises(SandboxTimeoutError) as late:
            await sandbox().exec(["sh", "-c", "echo early; sleep 60"], timeout=2)
        assert (late.value.truncated_output, late.value.reason) == ("early\n", "command")
        for failing in ({"cmd": ["missing"]}, {"cmd": ["true"], "cwd": "no"}, {"cmd": ["a\0"]}):
            assert (await sandbox().exec(**failing)).returncode == 127

        await sh(r"mkfifo pipe; ln -s loop loop; printf '\377' >binary")
        errors = {"pipe": PermissionError, "loop": FileNotFoundError, "a\0": PermissionError}
        errors |= {"binary/x": FileNotFoundError, "binary": UnicodeDecodeError}
        for file, error in errors.items():
            with pytest.raises(error):
                await sandbox().read_file(file)
        for user in ("", "missing"):
            with pytest.raises(SandboxUserUnsupportedError):
                await sandbox().write_file("x", "", user=user)
        return "checked"

    assert await results(doing(check, QEMU)) == ["checked"]


@solver
def lose_the_vm():
    async def solve(state, generate):
        os.kill(sandbox().as_type(VmSandbox).vm.link.machine.pid, signal.SIGKILL)
        return state

    return solve


@pytest.mark.parametrize("calls", [[("bash", {"command": "ls"})], []], ids=["tool", "scorer"])
async def test_a_fault_of_the_farm_is_a_sample_error_even_if_it_is_caught(calls):
    [log] = await run(calling([bash()], *calls, before=[lose_the_vm()]), fail_on_error=False)
    [sample] = log.samples
    assert "FarmError" in sample.error.message
    assert not any(reply.error or reply.text for reply in replies(log))
    # Inspect keeps a score that was given before the error, as docs/inspect.md warns.
    assert bool(sample.scores) == (not calls)


async def test_a_machine_that_the_model_shut_down_is_scored():
    [log] = await run(
        calling([bash()], ("bash", {"command": "echo o >/proc/sysrq-trigger; sleep 9"}))
    )
    assert [reply.error.type for reply in replies(log)] == ["sandbox_unavailable"]
    assert not log.samples[0].error and log.samples[0].scores["forgiving"].value == 0


async def test_a_time_limit_ends_the_command_and_the_sample_is_scored():
    [log] = await run(calling([bash()], ("bash", {"command": "sleep 600"})), time_limit=4)
    [sample] = log.samples
    assert sample.limit.type == "time" and sample.scores["forgiving"].value == 1


async def test_without_cleanup_machines_last_until_the_end_of_the_run():
    async def count():
        return len(vmms())

    task = doing(count, QEMU, [Sample("-"), Sample("-")])
    assert await results(task, sandbox_cleanup=False, max_samples=1) == [1, 2]


async def test_the_connection_is_a_working_ssh_command():
    async def log_in():
        await sandbox().write_file("note", "hello")
        argv = [*shlex.split((await sandbox().connection()).command), "cat note"]
        client = await asyncio.create_subprocess_exec(*argv, stdout=asyncio.subprocess.PIPE)
        return (await client.communicate())[0].decode()

    assert await results(doing(log_in)) == ["hello"]


async def test_inspects_injected_tools():
    calls = [
        ("text_editor", {"command": "create", "path": "/tmp/a", "file_text": "kept"}),
        ("bash_session", {"action": "type_submit", "input": "word=$(cat /tmp/a)"}),
        ("bash_session", {"action": "type_submit", "input": "echo $word"}),
    ]
    [log] = await run(calling([text_editor(), bash_session()], *calls))
    assert log.status == "success", log.error.traceback
    assert not any(reply.error for reply in replies(log))
    assert "kept" in replies(log)[-1].text
