"""What is particular to the process backend. tests/conformance has the rest."""

import os
import subprocess

import psutil
import pytest

from envfarm import Farm, FarmError
from envfarm.farm import host
from leaks import is_alive
from support import ENVFARM, FIXED, ROOT, add_task, run_episode, until, write

pytestmark = pytest.mark.vm

READ_ONLY_CHECK = """
import ctypes, os, sys
libc, REMOUNT_WRITABLE, DETACH = ctypes.CDLL(None), 0x1020, 2
for path in map(os.fsencode, sys.argv[1:]):
    flags = os.statvfs(path).f_flag
    assert flags & os.ST_RDONLY, path
    assert libc.mount(None, path, None, REMOUNT_WRITABLE | flags & 0xE, None) == -1, path
    assert libc.umount2(path, DETACH) == -1, path
for kind, result in ((b"proc", -1), (b"sysfs", -1), (b"cgroup2", -1), (b"tmpfs", 0)):
    assert libc.mount(kind, b"/mnt", kind, 0, None) == result, kind
"""


@pytest.fixture(scope="module")
async def farm():
    async with Farm("process", warm=0) as farm:
        await farm.snapshot("python")
        yield farm


async def test_an_episode_is_graded(farm):
    task = add_task({"type": "pytest"})
    assert (await run_episode(farm, task, write("calc.py", FIXED))).reward == 1
    assert (await run_episode(farm, task)).reward == 0


async def test_it_says_that_it_is_no_vm_and_refuses_to_fork(farm, vm):
    assert "not a VM" in farm.description
    with pytest.raises(FarmError, match="cannot fork"):
        await vm.snapshot()
    assert (await vm.exec("echo on")).stdout == b"on\n"


async def test_what_it_shares_with_the_host_is_read_only_for_good(vm):
    """Asks the sandbox's own mounts, and writes to nothing of the host's."""
    shared = ["/proc", "/sys", "/sys/devices/system", "/dev/null", "/dev/urandom", "/dev/tty"]
    result = await vm.exec(["python3", "-c", READ_ONLY_CHECK, *shared])
    assert (result.exit_code, result.stderr) == (0, b"")
    assert b"No space" in (await vm.exec("unshare --cgroup true")).stderr


async def test_it_has_namespaces_of_its_own_and_none_of_the_hosts_files(vm, tmp_path):
    for kind in ("user", "mnt", "pid", "net", "ipc", "uts"):
        inside = (await vm.exec(["readlink", f"/proc/self/ns/{kind}"])).stdout.decode().strip()
        assert inside.startswith(kind) and inside != os.readlink(f"/proc/self/ns/{kind}")
    assert (await vm.exec(["test", "-e", str(tmp_path)])).exit_code == 1
    assert (await vm.exec("ls /proc/1/root/")).exit_code == 2


async def test_a_timeout_finds_daemons_and_spares_those_of_other_commands(vm):
    await vm.exec("setsid -f sleep 501")
    daemons = "while :; do env -i setsid -f sh -c '(sleep 502 &)'; sleep 0.05; done"
    assert (await vm.exec(daemons, timeout=1)).timed_out
    assert (await vm.exec("ps -C sleep -o args=")).stdout == b"sleep 501\n"
    assert (await vm.link.call("ping"))[0].get("busy")
    assert not (await vm.link.call("kill_all"))[0].get("busy")
    assert (await vm.exec("pgrep sleep")).exit_code == 1


async def test_the_tasks_processes_are_measured_and_end_with_bwrap(vm):
    await vm.exec("setsid -f sleep 500")
    bwrap = psutil.Process(vm.link.machine.pid)
    family = [bwrap, *bwrap.children(recursive=True)]
    await until(lambda: set(vm.link.machine.pids()) == {process.pid for process in family})
    bwrap.kill()
    await until(lambda: not any(map(is_alive, family)))


async def test_a_snapshot_keeps_deletions_modes_links_and_attributes(farm):
    setup = [
        "rm /usr/bin/git; rm -r /etc/apt; mkdir /etc/apt; touch /etc/apt/only; echo a >/etc/hosts",
        "mkdir closed; echo kept >closed/file; ln closed/file link; truncate -s 9M sparse",
        """python3 -c 'import os; os.setxattr("link", "user.note", b"hi")'; chmod 0 closed link""",
    ]
    look = """ls /usr/bin/git /etc/apt; cat /etc/hosts closed/file; stat -c %a:%h closed link
        stat -c %a /tmp /etc/passwd; du sparse
        python3 -c 'import os; print(os.getxattr("link", "user.note")); os.rename("closed", "b")'
    """
    async with farm.restore(await farm.snapshot(add_task(setup=setup))) as vm:
        result = await vm.exec(look)
    assert result.exit_code == 0
    assert result.stdout.decode().split() == [
        *("/etc/apt:", "only", "a", "kept", "0:2", "0:2", "1777", "644", "0", "sparse", "b'hi'")
    ]


async def test_a_very_deep_and_closed_folder_is_removed(vm):
    """The check for leaks finds it if it stays."""
    nest = "import os\nfor _ in range(1200): os.mkdir('d'); os.chdir('d'); os.chmod('..', 0)"
    assert (await vm.exec(["python3", "-c", nest])).exit_code == 0


async def test_a_full_disk_is_the_farms_fault(vm, monkeypatch):
    full = os.statvfs_result((4096, 4096, *[0] * 8))
    monkeypatch.setattr(host.os, "statvfs", lambda path: full)
    with pytest.raises(FarmError, match="disk is full"):
        await vm.exec("true")


def test_a_host_that_forbids_user_namespaces_is_told_so(farm, tmp_path):
    """The limit is set in a user namespace that this test makes, and holds only there."""
    forbid = 'echo 0 >/proc/sys/user/max_user_namespaces; exec "$@"'
    run = [*ENVFARM, "run", "--tasks", ROOT / "tasks/semver-sort", "--policy", "noop"]
    argv = ["unshare", "-Ur", "sh", "-c", forbid, "sh", *run, "--backend", "process"]
    result = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "user.max_user_namespaces=0" in result.stderr
