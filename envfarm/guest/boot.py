"""Turns a bare kernel into the task's machine, then hands over to the agent."""

import fcntl
import glob
import os
import stat
import struct
import time
from functools import partial

from envfarm.guest import linux, protocol, task_root
from envfarm.guest.agent import Agent
from envfarm.guest.files import write_text
from envfarm.guest.groups import Cgroups
from envfarm.guest.port import Port, VsockPort
from envfarm.guest.watcher import Watcher

_SERIAL_PORT = "/dev/vport*p1"
_VSOCK_DEVICE = "0x0013"
_AGENT_RESERVE_BYTES = 48 << 20
_LEAST_PROCESSES = 512
_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207
# Nothing here needs to survive a crash, and background work would wake an idle guest.
_DISK_OPTIONS = "nobarrier,noauto_da_alloc,noinit_itable,no_prefetch_block_bitmaps"


def main() -> None:
    print(protocol.STARTED, flush=True)
    _start_kernel_services()
    reseed = partial(_reseed, os.open("/dev/urandom", os.O_RDWR))
    port, groups = _open_port(), Cgroups(_make_task_cgroup())
    is_new = _mount_task_root("/task")
    agent = Agent(port, groups, Watcher(os.open("/image", os.O_DIRECTORY)), reseed)
    task_root.start_init("/task/proc", _spare_from_the_oom_killer)
    task_root.move_into("/task")
    if is_new:
        task_root.write_host_files()
    agent.serve()


def _start_kernel_services() -> None:
    # pivot_root refuses to leave the initial root, but accepts a bind mount of it.
    linux.mount("/", "/runtime", flags=linux.MS_BIND)
    os.chdir("/runtime")
    linux.mount(".", "/", flags=linux.MS_MOVE)
    os.chroot(".")
    linux.mount("devtmpfs", "/dev", "devtmpfs")
    linux.mount("proc", "/proc", "proc")
    linux.mount("sysfs", "/sys", "sysfs")
    linux.mount("cgroup2", "/cgroup", "cgroup2", options="favordynmods")
    for name in sorted(os.listdir("/modules")):
        linux.load_module(f"/modules/{name}")
    # Each wake-up of an idle guest costs its host CPU time.
    write_text("/proc/sys/vm/stat_interval", "3600")
    write_text("/proc/sys/vm/compaction_proactiveness", "0")


def _open_port() -> Port:
    if _VSOCK_DEVICE in map(_read, glob.glob("/sys/bus/virtio/devices/*/device")):
        return VsockPort()
    while not (paths := glob.glob(_SERIAL_PORT)):
        time.sleep(0.01)
    return Port(os.open(paths[0], os.O_RDWR))


def _reseed(random: int, seed: bytes) -> None:
    fcntl.ioctl(random, _RNDADDENTROPY, struct.pack("ii", 8 * len(seed), len(seed)) + seed)
    # Added entropy alone waits in a pool, and clones would repeat each other until then.
    fcntl.ioctl(random, _RNDRESEEDCRNG)


def _make_task_cgroup() -> int:
    available = int(_read("/proc/meminfo").partition("MemAvailable:")[2].split()[0]) << 10
    write_text("/cgroup/cgroup.subtree_control", "+cpu +memory +pids")
    os.mkdir("/cgroup/user.slice")
    write_text("/cgroup/user.slice/memory.max", str(available - _AGENT_RESERVE_BYTES))
    write_text("/cgroup/user.slice/pids.max", str(max(_LEAST_PROCESSES, available >> 20)))
    return os.open("/cgroup/user.slice", os.O_DIRECTORY)


def _spare_from_the_oom_killer(proc: str) -> None:
    write_text(f"{proc}/self/oom_score_adj", "-1000")


def _mount_task_root(root: str) -> bool:
    """Whether the disk is new, and not one that another machine left."""
    disks = {_read(f"{path}/ro"): os.path.basename(path) for path in glob.glob("/sys/block/vd*")}
    linux.mount(f"/dev/{disks['1']}", "/image", "squashfs", linux.MS_RDONLY)
    linux.mount(f"/dev/{disks['0']}", "/disk", "ext4", linux.MS_NOATIME, _DISK_OPTIONS)
    if is_new := not os.path.exists("/disk/upper"):
        os.mkdir("/disk/upper")
        os.mkdir("/disk/work")
    layers = "lowerdir=/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on"
    linux.mount("overlay", root, "overlay", linux.MS_NOATIME, layers)
    linux.mount("sysfs", f"{root}/sys", "sysfs")
    task_root.mount_devices(f"{root}/dev", _make_device)
    return is_new


def _make_device(name: str, path: str) -> None:
    os.mknod(path, stat.S_IFCHR, os.makedev(*task_root.DEVICES[name]))
    os.chmod(path, 0o666)


def _read(path: str) -> str:
    with open(path) as file:
        return file.read().strip()
