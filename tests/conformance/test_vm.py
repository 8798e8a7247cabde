"""Commands, files and clones."""

import asyncio
import os
import random
import time

import pytest

from envfarm import FarmError
from support import add_task

pytestmark = pytest.mark.vm


async def test_exec_returns_bytes_and_the_exit_code(vm):
    result = await vm.exec(r"printf 'a\xff'; pwd >&2; exit 3")
    assert (result.stdout, result.stderr) == (b"a\xff", b"/workspace\n")
    assert (result.exit_code, result.timed_out, result.truncated) == (3, False, False)


async def test_exec_takes_input_a_folder_and_variables(vm):
    result = await vm.exec('cat; echo " $X $PWD"', stdin=b"in", env={"X": "x"}, cwd="/tmp")
    assert result.stdout == b"in x /tmp\n"
    assert (await vm.exec(["no-such-program"])).exit_code == 127
    assert (await vm.exec("kill -9 $$")).exit_code == 137


async def test_files_of_several_chunks_round_trip(vm):
    data = random.Random(0).randbytes(2_500_000)
    await vm.write("new folder/é.bin", data)
    assert await vm.read("/workspace/new folder/é.bin") == data
    await vm.write("new folder/é.bin", b"")
    assert await vm.read("new folder/é.bin") == b""


async def test_file_errors_are_ordinary_and_never_block(vm):
    await vm.exec("mkfifo pipe")
    with pytest.raises(FileNotFoundError):
        await vm.read("missing")
    with pytest.raises(IsADirectoryError):
        await vm.read("/tmp")
    for path in ("pipe", "/dev/zero"):
        with pytest.raises(OSError, match="Not a regular file"):
            await vm.read(path)


async def test_a_timeout_kills_all_that_the_command_started(vm):
    # In a nested host, the first start of these programs takes longer than the timeout.
    await vm.exec("setsid sleep 0")
    result = await vm.exec("echo early; setsid sleep 500 & sleep 500", timeout=3)
    assert result.timed_out and result.stdout == b"early\n"
    assert (await vm.exec("pgrep sleep")).exit_code == 1


async def test_a_command_is_done_when_it_exits_and_its_children_live_on(vm):
    result = await vm.exec("(while :; do echo more; sleep 0.2; done) & echo $! >pid", timeout=60)
    assert not result.timed_out
    assert (await vm.exec("sleep 1; kill -0 $(cat pid)")).exit_code == 0


async def test_long_output_keeps_its_start_and_its_end(vm):
    result = await vm.exec("seq 100000", max_output=1000)
    assert result.truncated and len(result.stdout) < 1100
    assert result.stdout.startswith(b"1\n2\n") and result.stdout.endswith(b"99999\n100000\n")


async def test_input_and_output_may_be_larger_than_a_frame(vm):
    data = random.Random(0).randbytes(9 << 20)
    result = await vm.exec("cat; echo end >&2", stdin=data, max_output=len(data))
    assert (result.stdout == data, result.stderr, result.truncated) == (True, b"end\n", False)
    for too_much in ({"max_output": vm.most_output + 1}, {"stdin": bytes(129 << 20)}):
        with pytest.raises(ValueError, match=next(iter(too_much))):
            await vm.exec("true", **too_much)


async def test_a_cancelled_command_leaves_no_large_output_in_the_guest(vm, monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda bits: 7 if bits > 32 else random.getrandbits(32))
    command = "head -c 2M /dev/zero; touch printed; exec sleep 500"
    printer = asyncio.create_task(vm.exec(command, max_output=4 << 20))
    await vm.exec("until [ -e printed ]; do sleep 0.1; done")
    printer.cancel()
    await vm.exec("while pgrep -x sleep; do :; done")
    with pytest.raises(OSError, match="7"):
        await vm.link.call("collect", parcel=7)


async def test_calls_overlap_and_a_cancelled_one_is_killed(vm):
    waiter = asyncio.create_task(vm.exec("until [ -e go ]; do sleep 0.1; done; echo went"))
    sleeper = asyncio.create_task(vm.exec("exec sleep 500"))
    await vm.exec("until pgrep -f '^sleep 500'; do :; done")
    sleeper.cancel()
    await vm.write("go", b"")
    assert (await waiter).stdout == b"went\n"
    assert (await vm.exec("pgrep -f '^sleep 500'")).exit_code == 1


async def test_clones_are_independent(farm, snapshot):
    look = "cat /workspace/who /etc/who; pgrep -c sleep; domainname"
    async with farm.restore(snapshot) as first, farm.restore(snapshot) as second:
        await first.exec("echo a | tee who /etc/who; domainname a; sleep 500 &")
        await first.exec("rm /usr/bin/git")
        assert (await first.exec(look)).stdout == b"a\na\n1\na\n"
        async with farm.restore(snapshot) as later:
            for clone in (second, later):
                assert (await clone.exec(look)).stdout == b"0\n(none)\n"
                assert (await clone.read("/usr/bin/git")).startswith(b"\x7fELF")


async def test_each_clone_has_its_own_random_state_and_the_right_time(farm, snapshot):
    async def sample():
        async with farm.restore(snapshot) as vm:
            before = time.time()
            now = float((await vm.exec(["date", "+%s.%N"])).stdout)
            assert before - 3 < now < time.time() + 1
            return await vm.read("/proc/sys/kernel/random/uuid")

    assert len({await sample() for _ in range(6)}) == 6


async def test_a_task_snapshot_has_the_workspace_and_nothing_hidden(farm):
    async with farm.restore(await farm.snapshot(add_task())) as vm:
        result = await vm.exec("ls -A . /tests /solution 2>/dev/null")
    assert result.stdout.split() == [b".:", b"calc.py"]


async def test_the_guest_has_no_network_and_none_of_the_hosts_variables(vm):
    interfaces = await vm.exec("tail -n +3 /proc/net/dev | cut -d: -f1; tail -n +2 /proc/net/route")
    assert b"lo" in interfaces.stdout.split() and b"eth" not in interfaces.stdout
    assert "PYTEST_CURRENT_TEST" in os.environ
    assert b"PYTEST" not in (await vm.exec("env; cat /proc/*/environ /proc/cmdline")).stdout


async def test_it_looks_like_an_ordinary_machine(vm):
    look = "whoami; hostname; git init -q && git status -s; ps -eo args=; env | cut -d= -f1 | sort"
    assert (await vm.exec(["sh", "-c", look])).stdout.decode().splitlines() == [
        *("root", "dev", "/sbin/init", f"sh -c {look}", "ps -eo args="),
        *("HOME", "LANG", "LOGNAME", "PAGER", "PATH", "PWD", "TERM", "USER"),
    ]
    traces = await vm.exec("ls -A / /tmp /root /run /etc /dev; ls /proc/self/fd | xargs")
    assert b"envfarm" not in traces.stdout and traces.stdout.endswith(b"\n0 1 2 3\n")


async def test_a_closed_vm_says_so(farm, snapshot):
    async with farm.restore(snapshot) as vm:
        pass
    with pytest.raises(FarmError, match="closed"):
        await vm.exec("true")
