"""A damaged cache, a full disk and a broken channel each give a typed error."""

import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from envfarm import FarmError, GuestError
from envfarm.guest import protocol
from envfarm.paths import home
from leaks import vmms
from support import add_task, until

pytestmark = pytest.mark.vm


async def test_a_damaged_snapshot_is_refused_and_then_built_again(farm):
    task = add_task(setup=f"echo {uuid.uuid4()} >/dev/null; echo made >file")
    snapshot = await farm.snapshot(task)
    os.truncate(snapshot.saved.folder.path / "memory", 1 << 20)
    with pytest.raises(FarmError, match="is damaged; take the snapshot again"):
        async with farm.restore(snapshot):
            pass
    async with farm.restore(await farm.snapshot(task)) as vm:
        assert await vm.read("file") == b"made\n"


async def test_a_graders_snapshot_is_built_again_with_the_one_that_it_came_from(farm):
    task = add_task(setup=f"cp /proc/sys/kernel/random/uuid token # {uuid.uuid4()}")
    standby, tokens = ["sh", "-c", "kill -STOP $$"], []
    for _ in range(2):
        own, graders = await farm.snapshot(task), await farm.snapshot(task, standby=standby)
        async with farm.restore(own) as policys_vm, farm.restore(graders) as graders_vm:
            tokens.append(await policys_vm.read("token"))
            assert await graders_vm.read("token") == tokens[-1]
        os.truncate(own.saved.folder.path / "memory", 1 << 20)
    assert tokens[0] != tokens[1]


async def test_a_damaged_fork_is_refused(farm, vm):
    fork = await vm.snapshot()
    for file in fork.saved.folder.path.iterdir():
        if file.stat().st_nlink == 1:
            os.truncate(file, 10)
    with pytest.raises(FarmError):
        async with farm.restore(fork):
            pass


async def test_a_vm_whose_hibernated_state_is_damaged_is_lost_by_the_farm(farm, vm):
    await vm.write("kept", b"")
    await until(lambda: farm.census().parked)
    vm.link.residence.evict()
    await until(lambda: farm.census().hibernated)
    for file in vm.link.machine._folder.iterdir():
        if file.stat().st_nlink == 1 and not file.is_symlink():
            os.truncate(file, 10)
    with pytest.raises(FarmError, match="lost in hibernation"):
        await vm.read("kept")


async def test_a_guest_that_sends_a_stray_frame_is_blamed_and_ended(vm):
    # The agent answers this, and the host has no call of that number.
    vm.link.residence.line._channel._transport.write(protocol.encode(2**31, {"op": "ping"}))
    with pytest.raises(GuestError, match="malformed frame: it answers no call"):
        await vm.exec("true")
    await until(lambda: not vmms())


async def test_so_is_one_whose_stray_frame_arrives_just_after_it_is_parked(farm, vm):
    await until(lambda: farm.census().parked)
    vm.link.residence.line._channel._transport.get_protocol().data_received(b"\xff" * 12)
    with pytest.raises(GuestError, match="malformed frame"):
        await vm.exec("true")


def test_scratch_space_outlasts_the_deletion_of_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ENVFARM_HOME", str(tmp_path / "home"))
    program = "import shutil; from envfarm.scratch import Scratch as S\n"
    program += "shutil.rmtree(S().path.parents[2]); assert (new := S()).path.is_dir()"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_full_disk_is_the_farms_fault_and_leaks_nothing(snapshot, tmp_path):
    spec = snapshot.saved.spec
    entries = [snapshot.saved.folder, spec.image.entry, *spec.runtime.entries]
    folders = [entry.path.relative_to(home()) for entry in entries]
    # On tmpfs alone, even reading a hole in a mapped file takes space.
    script = """mount -t tmpfs -o size=1g tmpfs "$ENVFARM_HOME"
        cp -a --parents "${@:3}" "$ENVFARM_HOME"
        cp -a --parents --sparse=never "$3/memory" "$ENVFARM_HOME"
        exec "$1" "$2" """
    program = Path(__file__).with_name("on_a_full_disk.py")
    result = subprocess.run(
        ["unshare", "-rm", "bash", "-ec", script, "-", sys.executable, program, *folders],
        cwd=home(),
        env=os.environ | {"ENVFARM_HOME": str(tmp_path), "PYTHONPATH": str(program.parents[1])},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (0, "recovered\n"), result.stderr
