"""What is particular to Firecracker. Without KVM, test_firecracker.py runs these nested."""

import errno
import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import nested
from envfarm import Farm, FarmError, GuestError
from envfarm.farm.backends import firecracker, firecracker_memory
from envfarm.farm.backends.firecracker_jail import JAILED_ID
from envfarm.farm.backends.firecracker_machine import FirecrackerMachine
from leaks import vmms
from support import add_task, farm_on, until

pytestmark = pytest.mark.vm

# The package's __init__ changes the host and imports `MicroVM`, so an empty one stands in for it.
CLIENT = """
import sys, types
sys.path.insert(0, sys.argv[1])
sys.modules["firecracker"] = package = types.ModuleType("firecracker")
package.__path__ = [f"{sys.argv[1]}/firecracker"]
from firecracker.api import Api
print(Api(sys.argv[2]).vm_config.get().text)
"""


@pytest.fixture(scope="module")
async def farm(pytestconfig):
    async with farm_on("firecracker", pytestconfig) as farm:
        yield farm


async def hibernate(farm, vm):
    await until(lambda: farm.census().parked == 1)
    vm.link.residence.evict()
    await until(lambda: farm.census().hibernated == 1, seconds=600)
    assert vmms() == []


def no_space(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


async def test_auto_takes_it(farm):
    async with Farm() as chosen:
        assert chosen.description == farm.description
        assert chosen.description.startswith("Firecracker v")


async def test_an_independent_client_reads_back_the_configuration(vm, tmp_path):
    if not (client := Path("/", nested.CLIENT)).exists():
        nested.install_client(client := tmp_path)
    async with vm.link.pinned():
        api = f"/proc/{vm.link.machine.pid}/cwd/api.sock"
        output = subprocess.check_output([sys.executable, "-Sc", CLIENT, client, api], timeout=300)
    config = json.loads(output)
    sizes = config["machine-config"]
    assert (sizes["vcpu_count"], sizes["mem_size_mib"]) == (1, 512)
    drives = {drive["path_on_host"]: drive["is_read_only"] for drive in config["drives"]}
    assert drives == {"image": True, "disk": False}
    assert (config["vsock"]["uds_path"], config["network-interfaces"]) == ("vsock.sock", [])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root uses the jailer")
async def test_a_jailed_vmm_has_no_privilege_and_can_write_nothing_that_is_shared(vm, snapshot):
    fork = await vm.snapshot()
    vmm = psutil.Process(vm.link.machine.pid)
    proc = Path(f"/proc/{vmm.pid}")
    assert vmm.name() == "firecracker" and {*vmm.uids(), *vmm.gids()} == {JAILED_ID}
    assert "Seccomp:\t2" in (proc / "status").read_text()
    for kind in ("pid", "net", "mnt"):
        assert os.readlink(proc / "ns" / kind) != os.readlink(f"/proc/self/ns/{kind}")
    assert (proc / "root/image").exists() and not (proc / "root/etc").exists()
    folders = (snapshot.saved.folder.path, fork.saved.folder.path)
    shared = [proc / "root/image", *(file for folder in folders for file in folder.iterdir())]
    for status in map(os.stat, shared):
        assert status.st_uid == 0 and not status.st_mode & stat.S_IWOTH
    assert (proc / "root/disk").stat().st_uid == JAILED_ID


async def test_hibernation_keeps_only_what_changed_and_loses_none_of_it(farm, vm, snapshot):
    await vm.write("/dev/shm/first", b"1")
    await hibernate(farm, vm)
    folder = vm.link.machine._folder
    assert (folder / "memory").samefile(snapshot.saved.folder.path / "memory")
    assert 0 < sum(file.stat().st_size for file in folder.glob("pages-*")) < 32 << 20
    await vm.write("second", b"2")
    await vm.link.call("sync")
    await hibernate(farm, vm)
    async with farm.restore(await vm.snapshot()) as fork:
        look = "echo 1 >/proc/sys/vm/drop_caches; cat /dev/shm/first second"
        assert (await fork.exec(look)).stdout == b"12"


async def test_the_guest_goes_on_after_saves_that_fail_and_saves_in_a_row(farm, vm, monkeypatch):
    await vm.write("kept", b"yes")
    # Firecracker resets the agent's connection between these two.
    for step in ((FirecrackerMachine, "_write_snapshot"), (firecracker_memory, "save")):
        with monkeypatch.context() as patch, pytest.raises(FarmError, match="No space"):
            patch.setattr(*step, no_space)
            await vm.snapshot()
    await vm.snapshot()
    async with farm.restore(await vm.snapshot()) as fork:
        assert await fork.read("kept") == await vm.read("kept") == b"yes"


async def test_a_full_host_disk_is_the_farms_fault(vm, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda path: os.statvfs_result([4096] * 3 + [0] * 7))
    with pytest.raises(FarmError, match="the host's disk is full"):
        await vm.write("a", b"a")


@pytest.mark.slow
async def test_a_guest_that_floods_its_console_and_reboots_gets_the_blame(vm):
    flood = "mknod /dev/ttyS0 c 4 64; head -c 70000 /dev/zero >/dev/ttyS0"
    with pytest.raises(GuestError, match="shut down"):
        await vm.exec(f"{flood}; echo b >/proc/sysrq-trigger", timeout=900)


@pytest.mark.slow
async def test_a_fork_of_a_guest_whose_memory_is_in_two_parts(farm):
    async with farm.restore(await farm.snapshot(add_task(memory_mib=4096))) as vm:
        await vm.write("/dev/shm/kept", b"yes")
        branch = await vm.snapshot()
    assert len(firecracker_memory.files(branch.saved.folder.path)) == 2
    async with farm.restore(branch) as fork:
        assert (await fork.exec("cat /dev/shm/kept")).stdout == b"yes"


@pytest.mark.slow
async def test_a_guest_can_hibernate_before_its_first_snapshot(farm, snapshot):
    async with farm._open.fleet.boot(snapshot.saved.spec) as vm:
        await vm.write("/dev/shm/kept", b"yes")
        await hibernate(farm, vm)
        assert await vm.read("/dev/shm/kept") == b"yes"


@pytest.mark.slow
async def test_it_also_runs_with_no_jailer(farm, monkeypatch):
    programs = firecracker._find_programs()._replace(jailer=None)
    monkeypatch.setattr(firecracker, "_find_programs", lambda: programs)
    async with Farm("firecracker") as plain, plain.restore(await plain.snapshot("python")) as vm:
        assert psutil.Process(vm.link.machine.pid).ppid() == os.getpid()
        await vm.write("kept", b"yes")
        await hibernate(plain, vm)
        async with plain.restore(await vm.snapshot()) as fork:
            assert await fork.read("kept") == b"yes"
