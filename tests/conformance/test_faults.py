"""What a guest does to itself is its own fault, and what befalls it from outside is the farm's."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from envfarm import Farm, FarmError, GuestError
from envfarm.farm import line
from leaks import is_alive, scratch_folders, vmms
from support import add_task, wait_for

pytestmark = pytest.mark.vm
isolated = pytest.mark.needs("ISOLATION")

WRECKERS = {
    "kills every process": "kill -9 -1",
    "deletes its root": "rm -rf /bin /etc /dev/* /lib* /root /usr/bin /usr/lib/python3.11",
    "fills the disk": "cat /dev/zero >/tmp/fill",
    "takes all memory": "tail /dev/zero",
    "starts processes without end": "f() { f | f & }; f; while :; do sleep 1; done",
}


@isolated
@pytest.mark.parametrize("how", WRECKERS)
async def test_the_agent_outlives_a_wrecking_command_and_no_other_vm_notices(farm, vm, how):
    async with farm.restore(await farm.snapshot(add_task(disk_mib=64))) as wrecked:
        await wrecked.write("kept", b"still here")
        wrecking = wrecked.exec(WRECKERS[how], timeout=15 if "without end" in how else 300)
        _, other = await asyncio.gather(wrecking, vm.exec("sleep 1; echo fine"))
        assert await wrecked.read("kept") == b"still here"
    assert other.stdout == b"fine\n"


async def test_a_gigabyte_of_output_is_cut(vm):
    result = await vm.exec("dd if=/dev/zero bs=1M count=1024 status=none; echo end", timeout=500)
    assert result.truncated and result.stdout.endswith(b"\0end\n") and len(result.stdout) < 3 << 20


@isolated
@pytest.mark.parametrize("key", ["o", "c", "b"], ids=["power off", "panic", "reboot"])
async def test_a_guest_that_ends_itself_gets_the_blame(vm, key, monkeypatch):
    monkeypatch.setattr(line, "ANSWER_SECONDS", 10)
    with pytest.raises(GuestError, match=r"shut down|no answer"):
        await vm.exec(f"echo {key} >/proc/sysrq-trigger; sleep 500", timeout=10)
    with pytest.raises(GuestError):
        await vm.read("/etc/hostname")


@isolated
async def test_so_does_one_that_ends_the_init_that_commands_run_under(vm):
    await vm.exec(["python3", "-c", "import ctypes; ctypes.CDLL(None).reboot(0x1234567)"])
    with pytest.raises(GuestError, match="can no longer start a command"):
        await vm.exec("true")


@pytest.mark.parametrize("signal", [9, 15])
async def test_a_vmm_that_is_ended_from_outside_is_the_farms_fault(vm, signal):
    asyncio.get_running_loop().call_later(1, os.kill, vm.link.machine.pid, signal)
    with pytest.raises(FarmError, match="the VM was lost"):
        await vm.exec("sleep 500")


async def test_so_is_one_that_is_ended_between_calls(vm):
    await asyncio.sleep(0.5)
    os.kill(vm.link.machine.pid, 9)
    with pytest.raises(FarmError, match="the VM was lost"):
        await vm.exec("true")


async def test_a_cancelled_restore_leaks_nothing(farm, snapshot):
    async def hold():
        async with farm.restore(snapshot):
            await asyncio.Event().wait()

    for delay in (0, 0.001, 0.005, 0.02, 0.05, 0.1, 0.5, 1):
        task = asyncio.create_task(hold())
        await asyncio.sleep(delay)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        assert vmms() == [] and not scratch_folders()


async def test_no_vm_outlives_a_killed_controller_and_the_next_one_clears_its_files(backend):
    program = f"""
import asyncio
from envfarm import Farm

async def main():
    async with Farm({backend!r}) as farm:
        snapshot = await farm.snapshot("python")
        async with farm.restore(snapshot) as parked, farm.restore(snapshot) as busy:
            await busy.exec("sleep 500 &")
            print("ready", flush=True)
            async with farm.restore(snapshot):
                await asyncio.sleep(500)

asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as controller:
        try:
            assert controller.stdout.readline() == b"ready\n"
            started = vmms(controller.pid)
            assert len(started) >= 2 and scratch_folders(controller.pid)
        finally:
            controller.kill()
    assert wait_for(lambda: not any(map(is_alive, started)), seconds=30)
    # For a moment, a child that was being started or another farm's sweep may hold the lock.
    deadline = time.monotonic() + 30
    while scratch_folders(controller.pid):
        assert time.monotonic() < deadline
        async with Farm(backend):
            pass
