"""Parking, hibernation and the warm pool."""

import asyncio
import os
import time
from contextlib import AsyncExitStack

import psutil
import pytest

from envfarm import Farm
from envfarm.farm import admission
from leaks import is_alive, vmms
from support import add_task, until

pytestmark = pytest.mark.vm
freezes = pytest.mark.needs("MEMORY_SNAPSHOTS")


def is_stopped(vm):
    return psutil.Process(vm.link.machine.pid).status() == psutil.STATUS_STOPPED


@freezes
async def test_a_vm_is_parked_between_calls_and_wakes_with_the_right_time(vm):
    await vm.exec("date -s 2001-01-01")
    await until(lambda: is_stopped(vm))
    await asyncio.sleep(1.5)
    before = time.time()
    assert before - 3 < float((await vm.exec(["date", "+%s.%N"])).stdout) < time.time() + 1


@freezes
async def test_it_runs_on_while_a_process_that_a_caller_started_is_alive(vm):
    await vm.exec("setsid sleep 500 &")
    await asyncio.sleep(0.5)
    assert not is_stopped(vm)
    # The last process ends after the call has.
    await vm.exec("(sleep 1; pkill sleep) &")
    await until(lambda: is_stopped(vm))


@freezes
@pytest.mark.parametrize("park", [True, False])
async def test_a_service_keeps_it_running_only_if_the_task_says_so(farm, park):
    task = add_task(park=park, services=[{"name": "s", "command": "sleep 9999", "ready": "true"}])
    async with farm.restore(await farm.snapshot(task)) as vm:
        await vm.exec("true")
        await asyncio.sleep(1)
        assert is_stopped(vm) == park


@freezes
async def test_more_vms_than_fit_are_open_at_once_and_each_keeps_its_state(backend):
    async with Farm(backend, memory_mib=160) as farm, AsyncExitStack() as stack:
        snapshot, vms = await farm.snapshot("python"), []
        for number in range(4):
            vms.append(vm := await stack.enter_async_context(farm.restore(snapshot)))
            await vm.exec(f"echo {number} | tee /dev/shm/memory >disk; sync")
        assert farm.census().hibernated == 4 - len(vmms()) > 0

        async def look(vm):
            before = time.time()
            result = await vm.exec(
                "echo 1 >/proc/sys/vm/drop_caches; cat /dev/shm/memory disk; date +%s"
            )
            *numbers, now = map(int, result.stdout.split())
            assert before - 3 < now < time.time() + 1
            return numbers

        for _ in range(2):
            assert await asyncio.gather(*map(look, vms)) == [[n, n] for n in range(4)]
        async with farm.restore(await vms[0].snapshot()) as fork:
            assert await look(fork) == [0, 0]


async def test_rollouts_that_fill_the_budget_can_each_still_open_a_grader(backend, monkeypatch):
    monkeypatch.setattr(admission, "URGENT_PATIENCE_SECONDS", 0.5)
    async with Farm(backend, memory_mib=160) as farm:
        snapshot = await farm.snapshot("python")

        async def roll_out():
            async with farm.restore(snapshot) as vm:
                await vm.exec("sleep 500 &")
                async with farm.restore(snapshot) as grader:
                    await grader.write("a", b"")
                return (await vm.exec("pgrep -c sleep")).stdout

        assert await asyncio.gather(roll_out(), roll_out()) == [b"1\n"] * 2


async def test_the_warm_pool_hands_out_fresh_clones_and_passes_over_dead_ones(backend):
    async with Farm(backend, warm=2) as farm:
        async with farm.restore(await farm.snapshot("python")) as vm:
            await vm.write("used", b"")
        await until(lambda: farm.census().spare == 2)
        spares = {process.pid for process in vmms()}
        async with farm.restore(await farm.snapshot(add_task())) as vm:
            assert vm.link.machine.pid in spares
            assert (await vm.exec("ls")).stdout == b"calc.py\n"
        await until(lambda: farm.census().spare == 2)
        killed = list(vmms())
        for process in killed:
            os.kill(process.pid, 9)
        await until(lambda: not any(map(is_alive, killed)))
        async with farm.restore(await farm.snapshot("python")) as vm:
            assert (await vm.exec("ls")).stdout == b""
