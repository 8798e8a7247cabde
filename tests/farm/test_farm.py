import asyncio
import os
import subprocess
import time

import psutil
import pytest

from envfarm import Farm, FarmError, InputError
from leaks import vmms
from support import until

pytestmark = [pytest.mark.vm, pytest.mark.usefixtures("farm")]


async def test_a_vm_that_grows_between_calls_is_charged_for_it_and_pushes_others_out():
    async with Farm(memory_mib=330) as farm:
        snapshot = await farm.snapshot("python")
        async with farm.restore(snapshot) as idle, farm.restore(snapshot) as growing:
            await idle.write("kept", b"yes")
            assert farm.census().hibernated == 0
            await growing.exec("""(sleep 1; python3 -c "b'x' * (330 << 20)"; sleep 500) &""")
            await until(lambda: farm.census().hibernated == 1 and farm.census().memory_mib > 330)
            assert len(vmms()) == 1
            await growing.exec("pkill sleep; pkill python3; pkill bash")
            assert await idle.read("kept") == b"yes"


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


async def test_misuse_gets_a_clear_error(farm):
    with pytest.raises(InputError, match="unknown image 'pyton'; did you mean 'python'"):
        await farm.snapshot("pyton")
    with pytest.raises(FarmError, match="not open"):
        await Farm().snapshot("python")
    with pytest.raises(FarmError, match="ended before it stood by: oops"):
        await farm.snapshot("python", standby=["sh", "-c", "echo oops >&2"])
