"""Turns a bare kernel into the task's machine, then hands over to the agent's loop."""

import fcntl
import gc
import glob
import os
import signal
import socket
import stat
import struct
import sys
import time
import warnings

from envfarm.guest import linux, protocol
from envfarm.guest.agent import Agent

_DISK = "/dev/vda"
_PORT = "/dev/vport*p1"
_AGENT_RESERVE_BYTES = 48 << 20
_MAX_PROCESSES = 512
_DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
    "ptmx": (5, 2),
}
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1


def main() -> None:
    print(protocol.STARTED, flush=True)
    _start_kernel_services()
    channel = os.open(_wait_for(_PORT), os.O_RDWR)
    task_bytes = _available_memory() - _AGENT_RESERVE_BYTES
    agent = Agent(channel, _make_task_cgroup(task_bytes))
    # Files count against the task's memory, so half is the most that leaves it room to run.
    _mount_task_root("/task", disk_bytes=task_bytes // 2)
    _stop_importing()
    linux.pivot_root("/task")
    _name_the_machine()
    _start_task_init()
    # Spares every clone and every fork from copying pages that the collector would touch.
    gc.freeze()
    agent.serve()


def _start_kernel_services() -> None:
    # pivot_root refuses to leave the initial root, but accepts a bind mount of it.
    linux.mount("/", "/runtime", flags=linux.MS_BIND)
    os.chdir("/runtime")
    linux.mount(".", "/", flags=linux.MS_MOVE)
    os.chroot(".")
    linux.mount("devtmpfs", "/dev", "devtmpfs")
    linux.mount("proc", "/proc", "proc")
    linux.mount("cgroup2", "/cgroup", "cgroup2", options="favordynmods")
    for name in sorted(os.listdir("/modules")):
        linux.load_module(f"/modules/{name}")
    # Each wake-up of an idle guest costs its host CPU time.
    _write("/proc/sys/vm/stat_interval", "3600")
    _write("/proc/sys/vm/compaction_proactiveness", "0")


def _wait_for(pattern: str) -> str:
    while not (paths := glob.glob(pattern)):
        time.sleep(0.01)
    return paths[0]


def _available_memory() -> int:
    with open("/proc/meminfo") as lines:
        return next(int(line.split()[1]) << 10 for line in lines if "MemAvailable" in line)


def _make_task_cgroup(memory_bytes: int) -> int:
    _write("/cgroup/cgroup.subtree_control", "+cpu +memory +pids")
    os.mkdir("/cgroup/task")
    _write("/cgroup/task/memory.max", str(memory_bytes))
    _write("/cgroup/task/pids.max", str(_MAX_PROCESSES))
    return os.open("/cgroup/task", os.O_DIRECTORY)


def _mount_task_root(root: str, disk_bytes: int) -> None:
    linux.mount(_wait_for(_DISK), "/image", "squashfs", linux.MS_RDONLY)
    linux.mount("tmpfs", "/changes", "tmpfs", options=f"size={disk_bytes},mode=755")
    os.mkdir("/changes/upper")
    os.mkdir("/changes/work")
    layers = "lowerdir=/image,upperdir=/changes/upper,workdir=/changes/work,redirect_dir=on"
    linux.mount("overlay", root, "overlay", linux.MS_NOATIME, layers)
    linux.mount("sysfs", f"{root}/sys", "sysfs")
    _mount_private_devices(f"{root}/dev")


def _mount_private_devices(dev: str) -> None:
    linux.mount("tmpfs", dev, "tmpfs", options="size=32m,mode=755")
    for name, numbers in _DEVICES.items():
        os.mknod(f"{dev}/{name}", stat.S_IFCHR, os.makedev(*numbers))
        os.chmod(f"{dev}/{name}", 0o666)
    linux.mount("devpts", f"{dev}/pts", "devpts", options="mode=620,ptmxmode=666")
    os.mkdir(f"{dev}/shm")
    os.chmod(f"{dev}/shm", 0o1777)
    os.symlink("/proc/self/fd", f"{dev}/fd")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"/proc/self/fd/{number}", f"{dev}/{name}")


def _stop_importing() -> None:
    """From here on, a late import would run the task's files inside the agent."""
    warnings.simplefilter("ignore")
    sys.meta_path.clear()


def _name_the_machine() -> None:
    socket.sethostname("dev")
    _write("/etc/hostname", "dev\n")
    _write("/etc/hosts", "127.0.0.1 localhost dev\n::1 localhost\n")
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _start_task_init() -> None:
    """Starts PID 1 of the namespace that all commands share. It only reaps orphans."""
    linux.put_children_in_new_pid_namespace()
    ready, report_ready = os.pipe()
    if os.fork() == 0:
        linux.mount("proc", "/proc", "proc")
        _write("/proc/self/comm", "init")
        _write("/proc/self/oom_score_adj", "-1000")
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.closerange(0, 1024)
        while True:
            signal.pause()
    os.close(report_ready)
    os.read(ready, 1)
    os.close(ready)


def _write(path: str, text: str) -> None:
    with open(path, "w") as file:
        file.write(text)
