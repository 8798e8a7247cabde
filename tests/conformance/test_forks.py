"""Live forks."""

import asyncio
from contextlib import suppress

import pytest

pytestmark = [pytest.mark.vm, pytest.mark.needs("MEMORY_SNAPSHOTS")]


async def test_a_fork_has_the_memory_processes_and_disk_and_then_goes_its_own_way(farm, vm):
    await vm.exec(
        "echo parent >file; (secret=42; until [ -e go ]; do sleep 0.1; done; echo $secret >told) &"
    )
    running = asyncio.create_task(vm.exec("until [ -e done ]; do sleep 0.1; done; echo finished"))
    await vm.exec("true")
    branch = await vm.snapshot()
    await vm.write("file", b"changed")
    await vm.write("done", b"")
    assert (await running).stdout == b"finished\n"
    async with farm.restore(branch) as child:
        told = await child.exec("touch go done; until [ -s told ]; do :; done; cat told file")
        assert told.stdout == b"42\nparent\n"
    assert (await vm.exec("ls")).stdout == b"done\nfile\n"


async def test_forks_nest_and_outlive_their_parents(farm, snapshot):
    """Each generation's line is forced out to the disk, and read back from there."""
    flush = "sync; echo 3 >/proc/sys/vm/drop_caches"
    for generation in "abc":
        async with farm.restore(snapshot) as vm:
            await vm.exec(f"echo {generation} >>line; {flush}")
            snapshot = await vm.snapshot()
            await vm.exec(f"echo stray >>line; {flush}")
    async with farm.restore(snapshot) as first, farm.restore(snapshot) as second:
        await first.exec(f"echo mine >>line; {flush}")
        assert await second.read("line") == b"a\nb\nc\n"
        assert len({await vm.read("/proc/sys/kernel/random/uuid") for vm in (first, second)}) == 2


async def test_a_fork_of_a_vm_that_has_written_much_memory(farm, vm):
    digest = await vm.exec("yes ab | head -c 60M >/dev/shm/a; cp /dev/shm/a b; cksum <b")
    async with farm.restore(await vm.snapshot()) as child:
        assert (await child.exec("cksum </dev/shm/a; cksum <b")).stdout == digest.stdout * 2


async def test_the_parent_goes_on_after_a_cancelled_fork(vm):
    await vm.write("kept", b"yes")
    for delay in (0, 0.005, 0.02):
        fork = asyncio.create_task(vm.snapshot())
        await asyncio.sleep(delay)
        fork.cancel()
        with suppress(asyncio.CancelledError):
            await fork
        assert await vm.read("kept") == b"yes"
