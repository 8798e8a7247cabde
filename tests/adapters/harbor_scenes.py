"""A Harbor agent that plays the function which its instruction names. Harbor imports it."""

import asyncio
import os
import signal
from contextlib import suppress

import pytest
from harbor.agents.nop import NopAgent
from harbor.models.task.config import NetworkPolicy


class Scenes(NopAgent):
    async def run(self, instruction, environment, context):
        await globals()[instruction.strip().replace("-", "_")](environment, self.logs_dir)


async def said(environment, command, **options):
    result = await environment.exec(command, **options)
    assert result.return_code == 0, result
    return result.stdout.strip()


async def commands(environment, logs):
    result = await environment.exec("[[ $BASH ]] && echo out; printf 'err\\377' >&2; exit 3")
    assert (result.stdout, result.stderr, result.return_code) == ("out\n", "err\ufffd", 3)
    assert await said(environment, "pwd; id -un; echo $LENT") == "/app\nnobody\nlent"
    assert await said(environment, "pwd; id -u", cwd="/tmp", user=0) == "/tmp\n0"
    assert await said(environment, "echo $LENT", env={"LENT": "own"}) == "own"
    with environment.scoped_exec_env({"LENT": "scoped"}):
        assert await said(environment, "echo $LENT", env={"LENT": "own"}) == "scoped"
    assert "no user 'ghost'" in (await environment.exec("true", user="ghost")).stderr
    assert len(await said(environment, "head -c 9000000 /dev/zero | tr '\\0' x")) == 9_000_000
    with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
        await environment.exec("sleep 4321", timeout_sec=1)
    assert (await environment.exec("pgrep -x sleep")).return_code == 1
    heard = []

    async def listen(text, stream):
        heard.append((stream, text))

    with environment.scoped_output_callback(listen):
        await said(environment, "echo a; echo b >&2")
    assert heard == [("stdout", "a\n"), ("stderr", "b\n")]
    await said(environment, "touch done", user="root")


async def files(environment, logs):
    await said(environment, "mkdir -p /d/sub; cd /d; echo 1 | tee a.log b.txt sub/c.log sub/d.log")
    await environment.download_dir_filtered(
        source_dir="/d", target_dir=logs / "some", include=["*.log"], exclude=["*d.*"]
    )
    assert sorted(path.name for path in (logs / "some").rglob("*.*")) == ["a.log", "c.log"]
    await said(environment, "cd /logs/artifacts; echo kept >kept; ln -s /etc/passwd out")
    await said(environment, "truncate -s 1G /logs/artifacts/huge /logs/verifier/huge; touch done")
    await said(environment, "cd /logs/verifier; touch $(seq 2100)")


async def network(environment, logs):
    async def answer(reader, writer):
        writer.write(b"from the host\n")
        with suppress(ConnectionResetError):
            await reader.read()
        closed.set()

    closed, server = asyncio.Event(), await asyncio.start_server(answer, "127.0.0.1", 0)
    address = f"/dev/tcp/host.internal/{server.sockets[0].getsockname()[1]}"
    await said(environment, f"echo {address} >/app/address; cat <{address} &>/app/heard &")
    await said(environment, "until [ -s /app/heard ]; do sleep 0.1; done", timeout_sec=60)
    assert await said(environment, "cat /app/heard") == "from the host" and not closed.is_set()
    phase = environment.network_policy
    await environment.set_network_policy(NetworkPolicy(network_mode="public"))
    await asyncio.wait_for(closed.wait(), 60)
    assert (await environment.exec(f"head -n1 <{address}")).return_code == 1
    await environment.set_network_policy(phase)
    assert await said(environment, f"head -n1 <{address}") == "from the host"
    await said(environment, "touch done")


async def overtime(environment, logs):
    await environment.exec("touch done; echo started >/logs/agent/log; sleep 600")


async def shutdown(environment, logs):
    await environment.exec("touch done; echo o >/proc/sysrq-trigger; sleep 600")


async def lose_the_vm(environment):
    async with environment._vm() as vm:
        os.kill(vm.link.machine.pid, signal.SIGKILL)


async def lost(environment, logs):
    await lose_the_vm(environment)
    await environment.exec("true")


async def lost_unnoticed(environment, logs):
    await lose_the_vm(environment)
    with suppress(RuntimeError):
        await environment.exec("true")


async def lost_after_a_failure(environment, logs):
    await lose_the_vm(environment)
    raise TimeoutError


async def forever(environment, logs):
    (logs / "started").touch()
    await environment.exec("sleep 600")
