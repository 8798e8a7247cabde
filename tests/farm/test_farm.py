import asyncio
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from envfarm import Farm, FarmError, InputError
from leaks import is_alive, vmms
from support import wait_for

pytestmark = [pytest.mark.vm, pytest.mark.usefixtures("farm")]


async def test_the_memory_budget_queues_clones_and_all_get_their_turn():
    async with Farm(memory_mib=400) as farm:
        snapshot = await farm.snapshot("python")

        async def visit():
            async with farm.restore(snapshot):
                await asyncio.sleep(1)
                return len(vmms())

        assert max(await asyncio.gather(*(visit() for _ in range(6)))) == 2


async def test_a_vm_that_grows_is_charged_for_it():
    async with Farm(memory_mib=400) as farm:
        snapshot = await farm.snapshot("python")

        async def second():
            async with farm.restore(snapshot):
                return len(vmms())

        async with farm.restore(snapshot) as first:
            await first.exec(["python3", "-c", "b'x' * (250 << 20)"])
            waiting = asyncio.create_task(second())
            await asyncio.wait([waiting], timeout=2)
        assert await waiting == 1


async def test_a_deadline_leaves_out_the_wait_for_a_cpu_slot():
    async with Farm(cpu_slots=1) as farm:
        snapshot = await farm.snapshot("python")
        async with farm.restore(snapshot) as hog, farm.restore(snapshot) as other:
            spinning = asyncio.create_task(hog.exec("while :; do :; done", timeout=8))
            await asyncio.sleep(0.1)
            result = await other.exec("echo ran", timeout=5)
            assert spinning.done()
            assert (result.stdout, result.timed_out) == (b"ran\n", False)


async def test_a_sleeping_command_lends_its_cpu_slot():
    async with Farm(cpu_slots=1) as farm:
        snapshot = await farm.snapshot("python")
        async with farm.restore(snapshot) as idle, farm.restore(snapshot) as other:
            sleeping = asyncio.create_task(idle.exec("sleep 100"))
            await asyncio.sleep(0.1)
            await other.exec("true")
            assert not sleeping.done()
            sleeping.cancel()


async def test_a_deadline_leaves_out_the_time_that_a_busy_host_takes(vm):
    """The VMM gets about a sixth of one CPU, so by the wall clock its deadline passes."""
    cpu, pid = {min(os.sched_getaffinity(0))}, vm.link.machine.pid
    rivals = [
        subprocess.Popen(["sh", "-c", "while :; do :; done"], start_new_session=True)
        for _ in range(5)
    ]
    try:
        for task in [
            *(rival.pid for rival in rivals),
            *(t.id for t in psutil.Process(pid).threads()),
        ]:
            os.sched_setaffinity(task, cpu)
        before = sum(psutil.Process(pid).cpu_times()[:2])
        assert (await vm.exec("while :; do :; done", timeout=2)).timed_out
        assert sum(psutil.Process(pid).cpu_times()[:2]) - before > 1.2
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()


async def test_nor_does_it_count_a_stall_of_the_vmm_or_of_the_controller(vm):
    process, loop = psutil.Process(vm.link.machine.pid), asyncio.get_running_loop()
    for stall, end in [(process.suspend, process.resume), (lambda: time.sleep(6), lambda: None)]:
        loop.call_later(1, stall)
        loop.call_later(7, end)
        waiting = asyncio.create_task(
            vm.exec("until [ -e go ]; do sleep 0.5; done; rm go", timeout=5)
        )
        await asyncio.sleep(7.5)
        await vm.write("go", b"")
        assert not (await waiting).timed_out


async def test_a_cancelled_restore_leaks_nothing(farm, snapshot):
    async def hold():
        async with farm.restore(snapshot):
            await asyncio.Event().wait()

    descriptors = psutil.Process().num_fds()
    for delay in (0, 0.001, 0.005, 0.02, 0.05, 0.1, 0.5):
        task = asyncio.create_task(hold())
        await asyncio.sleep(delay)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        assert vmms() == []
    await asyncio.sleep(0.1)
    assert psutil.Process().num_fds() <= descriptors


def test_no_vm_outlives_a_killed_controller():
    program = """
import asyncio
from envfarm import Farm

async def hold(farm):
    async with farm.restore(await farm.snapshot("python")) as vm:
        await vm.exec("sleep 500")

async def main():
    async with Farm() as farm:
        await asyncio.gather(*(hold(farm) for _ in range(12)))

asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", program]) as controller:
        try:
            started = wait_for(lambda: len(found := vmms(controller.pid)) >= 4 and found)
        finally:
            controller.kill()
    assert wait_for(lambda: not any(map(is_alive, started)), seconds=30)


async def test_misuse_gets_a_clear_error(farm):
    with pytest.raises(InputError, match="unknown image 'pyton'; did you mean 'python'"):
        await farm.snapshot("pyton")
    with pytest.raises(FarmError, match="not open"):
        await Farm().snapshot("python")
    with pytest.raises(FarmError, match="ended before it stood by: oops"):
        await farm.snapshot("python", standby=["sh", "-c", "echo oops >&2"])
