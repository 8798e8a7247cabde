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
