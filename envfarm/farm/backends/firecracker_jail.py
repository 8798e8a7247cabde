"""The one folder that a Firecracker process works in. Under the jailer, it is all that it sees.

A jailed VMM owns this folder, so nothing in it is trusted: it holds only links to files that the
farm opens by their names outside, and sockets that are opened without following links.
"""

import errno
import json
import os
import signal
import socket
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from envfarm.farm.backends.child import Child
from envfarm.scratch import remove_tree

API = "api.sock"
JAILED_ID = 65530
"""The user and group. Neither Debian nor systemd gives this one out."""

_NAME = "Firecracker"
# The parent-death signal is lost when the jailer changes user. So a shell that stays root holds
# it, as init of a PID namespace that ends with it.
_NAMESPACES = ("unshare", "--net", "--pid", "--fork", "--kill-child")
_INIT = ("/bin/sh", "-c", '"$@"; exit $?', "sh")
# A shell exits with 128 plus the signal. Higher codes are Firecracker's own.
_SIGNAL_CODES = range(129, 144)


class Programs(NamedTuple):
    firecracker: str
    jailer: str | None


class Jail:
    """Replaces any earlier one in `folder`."""

    def __init__(self, programs: Programs, folder: Path) -> None:
        self._programs = programs
        self._base = folder / "jail"
        # The jailer chooses this layout.
        self.root = self._base / Path(programs.firecracker).name / "vm" / "root"
        self.remove()
        self._base.mkdir()
        self.root.mkdir(parents=True)

    def show(self, *files: Path) -> None:
        """Links in files that others share, which a jailed VMM can read and not write."""
        for file in files:
            if self._programs.jailer:
                # It may have been lent to a VMM that has since ended.
                if file.stat().st_uid == JAILED_ID:
                    os.chown(file, 0, 0)
                file.chmod(0o644)
            self._link(file)

    def lend(self, *files: Path) -> None:
        """Links in files for it to write. While it lives, a snapshot may hold only copies."""
        for file in files:
            if self._programs.jailer:
                os.chown(file, JAILED_ID, JAILED_ID)
            self._link(file)

    def _link(self, file: Path) -> None:
        self.withdraw(file)
        (self.root / file.name).hardlink_to(file)

    def withdraw(self, *files: Path) -> None:
        for file in files:
            (self.root / file.name).unlink(missing_ok=True)

    def start(self, config: Mapping[str, object] | None) -> Child:
        """With a configuration, the guest boots at once."""
        options = ["--api-sock", API, "--level", "Error"]
        if config:
            (file := self._base / "config.json").write_text(json.dumps(config))
            self.show(file)
            options += ["--config-file", file.name]
        firecracker, jailer = self._programs
        if not jailer:
            return Child(_NAME, [firecracker, *options], self.root)
        where = ("--id", "vm", "--chroot-base-dir", str(self._base), "--exec-file", firecracker)
        who = ("--uid", str(JAILED_ID), "--gid", str(JAILED_ID))
        argv = [*_NAMESPACES, *_INIT, jailer, *where, *who, "--", *options]
        return _JailedChild(_NAME, argv, self.root)

    def connect(self, name: str) -> socket.socket:
        """Goes through a descriptor, also because a socket's path may have only 107 bytes."""
        descriptor = os.open(self.root / name, os.O_PATH | os.O_NOFOLLOW)
        try:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                raise OSError(errno.ENOTSOCK, "Not a socket", name)
            connection = socket.socket(socket.AF_UNIX)
            connection.setblocking(False)
            if code := connection.connect_ex(f"/proc/self/fd/{descriptor}"):
                connection.close()
                raise OSError(code, os.strerror(code), name)
            return connection
        finally:
            os.close(descriptor)

    def remove(self) -> None:
        remove_tree(self._base)


class _JailedChild(Child):
    """`unshare`, which exits as the VMM did, and only once its namespace is empty."""

    def kill(self) -> None:
        if self.exited.done():
            return
        with suppress(ProcessLookupError):
            # While it is stopped, it can neither start its child nor reap it.
            os.kill(self.pid, signal.SIGSTOP)
            for pid in _children(self.pid) or [self.pid]:
                os.kill(pid, signal.SIGKILL)
            os.kill(self.pid, signal.SIGCONT)

    async def describe_failure(self) -> str:
        description = await super().describe_failure()
        if self.exited.done() and (code := self.exited.result()) in _SIGNAL_CODES:
            return f"{_NAME} was ended by {signal.Signals(code - 128).name}"
        return description


def _children(pid: int) -> list[int]:
    try:
        return [int(n) for n in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    except FileNotFoundError:
        # A kernel may lack that file. This way reads every process's status.
        return [child.pid for child in psutil.Process(pid).children()]
