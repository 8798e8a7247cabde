"""Turns a bubblewrap sandbox into the task's machine, then hands over to the agent.

The sandbox's root is the user who runs the farm, who may be the host's root. Linux lets that user
write to /proc and chmod devices with no capability at all, so those mounts are read-only for good.
"""

import os
import signal
import sys

from envfarm.guest import linux, protocol, task_root
from envfarm.guest.agent import Agent
from envfarm.guest.files import write_text
from envfarm.guest.groups import MarkedGroups
from envfarm.guest.port import Port
from envfarm.guest.watcher import Watcher

IMAGE, DISK, TOPOLOGY = "/image", "/disk", "/sys/devices/system"
"""Where the host binds the unpacked image, the machine's folder and its own CPUs' description."""
UPPER = "upper"

_ROOT = "/task"
# Without `volatile`, each sandbox's end would sync the host's whole file system.
_LAYERS = f"lowerdir={IMAGE},upperdir={DISK}/{UPPER},workdir={DISK}/work,userxattr,volatile"
_OWN_NAMESPACES = linux.CLONE_NEWNS | linux.CLONE_NEWUTS | linux.CLONE_NEWIPC | linux.CLONE_NEWNET


class _SocketPort(Port):
    def on_end(self) -> None:
        """The agent is PID 1 of the sandbox, so this ends all of it."""
        os._exit(0)


def main() -> None:
    port = _SocketPort(os.dup(inherited := int(sys.argv[1])))
    os.close(inherited)
    os.umask(0o022)
    is_new = not os.listdir(f"{DISK}/{UPPER}")
    _mount_task_root()
    task_root.start_init(f"{_ROOT}/proc")
    _protect_the_host()
    _keep_ignored_signals_from_commands()
    linux.set_domain_name(b"(none)")
    groups = MarkedGroups(os.open("/proc", os.O_DIRECTORY))
    agent = Agent(port, groups, Watcher(os.open(IMAGE, os.O_DIRECTORY)), reseed=None)
    # pivot_root refuses a locked mount, but accepts a bind mount of it.
    linux.bind(_ROOT, _ROOT)
    task_root.move_into(_ROOT)
    if is_new:
        task_root.write_host_files()
    port.send(protocol.HELLO)
    agent.serve()


def _keep_ignored_signals_from_commands() -> None:
    """nohup and `&` leave some ignored, and that survives an exec.

    A handler would swallow one sent to a child before its exec. PID 1 is safe without one.
    """
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)


def _mount_task_root() -> None:
    os.mkdir(f"{DISK}/work")
    linux.mount("overlay", _ROOT, "overlay", options=_LAYERS)
    task_root.mount_devices(f"{_ROOT}/dev", _bind_device)
    linux.mount("sysfs", f"{_ROOT}/sys", "tmpfs", options="mode=555")
    if os.path.isdir(TOPOLOGY):
        os.makedirs(_ROOT + TOPOLOGY)
        linux.bind(TOPOLOGY, _ROOT + TOPOLOGY)
    linux.make_read_only(f"{_ROOT}/sys")


def _bind_device(name: str, path: str) -> None:
    """A read-only mount still lets a device be written to."""
    write_text(path, "")
    linux.bind(f"/dev/{name}", path)
    linux.make_read_only(path)


def _protect_the_host() -> None:
    # In a cgroup namespace of its own, a task could mount the host's cgroup and write to it.
    write_text(f"{_ROOT}/proc/sys/user/max_cgroup_namespaces", "0")
    linux.make_read_only(f"{_ROOT}/proc")
    # Mounts that a new user namespace inherits are locked: it cannot undo them or their flags.
    linux.unshare(linux.CLONE_NEWUSER | _OWN_NAMESPACES)
    write_text("/proc/self/setgroups", "deny")
    write_text("/proc/self/uid_map", "0 0 1")
    write_text("/proc/self/gid_map", "0 0 1")
    linux.make_read_only("/proc")
