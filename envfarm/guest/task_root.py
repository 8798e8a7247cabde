"""Makes a mounted image look like an ordinary machine, and moves the agent into it."""

import ctypes
import fcntl
import gc
import os
import signal
import socket
import struct
import sys
import warnings
from collections.abc import Callable

from envfarm.guest import linux
from envfarm.guest.files import write_text

DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
}
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1
# In /proc/self/stat, counting from the field after the name.
_ARGUMENTS_START, _ENVIRONMENT_END = 45, 48


def mount_devices(dev: str, make_device: Callable[[str, str], None]) -> None:
    """`make_device` takes a name in `DEVICES` and the path to make it at."""
    linux.mount("tmpfs", dev, "tmpfs", options="size=64m,mode=755")
    for name in DEVICES:
        make_device(name, f"{dev}/{name}")
    linux.mount("devpts", f"{dev}/pts", "devpts", options="mode=620,ptmxmode=666")
    os.symlink("pts/ptmx", f"{dev}/ptmx")
    os.mkdir(f"{dev}/shm")
    os.chmod(f"{dev}/shm", 0o1777)
    os.symlink("/proc/self/fd", f"{dev}/fd")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"/proc/self/fd/{number}", f"{dev}/{name}")


def move_into(root: str) -> None:
    _stop_importing()
    linux.pivot_root(root)
    _name_the_machine()
    # Spares every clone and every fork from copying pages that the collector would touch.
    gc.freeze()


def _stop_importing() -> None:
    """From here on, a late import would run the task's files inside the agent."""
    warnings.simplefilter("ignore")
    sys.meta_path.clear()


def write_host_files() -> None:
    write_text("/etc/hostname", "dev\n")
    write_text("/etc/hosts", "127.0.0.1 localhost dev\n::1 localhost\n")


def _name_the_machine() -> None:
    socket.sethostname("dev")
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def start_init(proc: str, on_proc_mounted: Callable[[str], None] = lambda proc: None) -> None:
    """Starts PID 1 of the namespace that all commands share. It only reaps orphans."""
    linux.unshare(linux.CLONE_NEWPID)
    ready, report_ready = os.pipe()
    if os.fork() == 0:
        linux.mount("proc", proc, "proc")
        on_proc_mounted(proc)
        _pose_as_init(f"{proc}/self")
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.closerange(0, 1024)
        while True:
            signal.pause()
    os.close(report_ready)
    os.read(ready, 1)
    os.close(ready)


def _pose_as_init(own_proc: str) -> None:
    write_text(f"{own_proc}/comm", "init")
    with open(f"{own_proc}/stat") as file:
        fields = file.read().rpartition(")")[2].split()
    start, end = int(fields[_ARGUMENTS_START]), int(fields[_ENVIRONMENT_END])
    ctypes.memmove(start, b"/sbin/init".ljust(end - start, b"\0"), end - start)
