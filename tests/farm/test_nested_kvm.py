"""QEMU's KVM path, on a host that is itself one of the farm's emulated VMs."""

import pytest

import nested

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

INSIDE = """
import asyncio, time
import nested_patience
from envfarm import Farm, GuestError

async def main():
    async with Farm(vm_memory_mib=256) as inner:
        print(inner.description)
        snapshot = await inner.snapshot("python")
        async with inner.restore(snapshot) as a, inner.restore(snapshot) as b:
            assert len({await vm.read("/proc/sys/kernel/random/uuid") for vm in (a, b)}) == 2
            before = time.time()
            assert before - 20 < int((await a.exec(["date", "+%s"])).stdout) < time.time() + 1
            await a.exec("echo a >who; sleep 900 & until pgrep sleep; do :; done")
            async with inner.restore(await a.snapshot()) as fork:
                forked = await fork.exec("cat who; pgrep -c sleep")
            print(forked.stdout, (await b.exec("ls")).stdout)
            try:
                await b.exec("echo c >/proc/sysrq-trigger")
            except GuestError as error:
                print(error)

asyncio.run(main())
"""


async def test_a_passing_probe_leads_to_clones_and_forks_on_kvm():
    async with nested.emulated_host(await nested.debian_layer(nested.QEMU)) as host:
        output = await nested.run(host, ["python3", "-c", INSIDE], 3000, cwd="tests")
    assert output.splitlines() == [
        "QEMU microvm, on KVM",
        r"b'a\n1\n' b''",
        "the machine shut down or crashed",
    ]
