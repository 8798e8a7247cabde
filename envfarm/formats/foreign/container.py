"""Turns the one container that a task describes into the fields of a VM."""

import math
import posixpath
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from envfarm.errors import InputError
from envfarm.formats.foreign.dockerfile import Launch, read_launch
from envfarm.formats.foreign.folders import inside
from envfarm.formats.foreign.keys import DISK_MIB, MEMORY_MIB
from envfarm.formats.foreign.overrides import Fields
from envfarm.image_names import ImageKind, kind_of

IDLE = ["sh", "-c", "sleep infinity"]
"""The command that keeps a container up for an agent."""

_IDLE_COMMANDS = (IDLE, ["sleep", "infinity"], ["tail", "-f", "/dev/null"])
_STARTED = "/dev/shm/.started"
# An entrypoint that runs its arguments has finished its own work by then. Others get ten seconds.
_IDLE_AND_SAY_SO = ["sh", "-c", f": >{_STARTED}; exec sleep 2147483647"]
_HAS_STARTED = f"for _ in $(seq 50); do [ -e {_STARTED} ] && break; sleep 0.2; done"
_LEAST_MEMORY_MIB = 256
_LEAST_DISK_MIB = 64


@dataclass
class Container:
    dockerfile: Path | None = None
    reference: str | None = None
    """Wins over the Dockerfile, which it is taken to be built from."""
    env: dict[str, str] = field(default_factory=dict)
    workdir: str | None = None
    user: str | None = None
    entrypoint: list[str] | None = None
    command: list[str] | None = None
    cpus: float | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    ready: str | None = None
    ready_timeout: float = 120.0
    is_offline: bool = False

    def task_fields(self, folder: Path) -> Fields:
        services = self._services(folder)
        return {
            "image": self._image(folder),
            "env": self.env,
            "workdir": self.workdir,
            "user": self.user,
            "cpus": math.ceil(self.cpus or 1),
            "memory_mib": max(self.memory_mib or MEMORY_MIB, _LEAST_MEMORY_MIB),
            "disk_mib": max(self.disk_mib or DISK_MIB, _LEAST_DISK_MIB),
            "services": services,
            "park": not services,
        }

    def _image(self, folder: Path) -> str:
        if self.reference:
            return self.reference
        assert self.dockerfile
        if not inside(self.dockerfile, folder).is_file():
            raise InputError(f"{self.dockerfile}: is missing, and the task names no other image")
        if kind_of(self.dockerfile.name) != ImageKind.DOCKERFILE:
            raise InputError(f"{self.dockerfile}: should be named Dockerfile or Dockerfile.NAME")
        return posixpath.normpath(self.dockerfile.relative_to(folder))

    def _services(self, folder: Path) -> list[Fields]:
        launch = Launch()
        if self.dockerfile and inside(self.dockerfile, folder).is_file():
            launch = read_launch(self.dockerfile)
        entrypoint = launch.entrypoint if self.entrypoint is None else self.entrypoint
        command = launch.command if self.command is None and not self.entrypoint else self.command
        if command in _IDLE_COMMANDS:
            command = _IDLE_AND_SAY_SO if entrypoint else []
        argv = [*entrypoint, *(command or ())]
        if argv in _IDLE_COMMANDS or argv in (["bash"], ["/bin/bash"]):
            argv = []
        if not (argv or self.ready):
            return []
        if argv and not self.user and launch.user == "":
            cause = "USER: a variable of the base image is not supported with an entrypoint"
            raise InputError(f"{self.dockerfile}: {cause}; name the user")
        start = _as_user(argv, self.user or launch.user) if argv else "true"
        ready = self.ready or _HAS_STARTED
        return [{"name": "main", "command": start, "ready": ready, "timeout": self.ready_timeout}]


def _as_user(argv: list[str], user: str | None) -> str:
    """Services start as root."""
    if user is None or user.partition(":")[0] in ("root", "0"):
        return f"exec {shlex.join(argv)}"
    home = f'HOME="$(getent passwd {shlex.quote(user.partition(":")[0])} | cut -d: -f6)"'
    return f"{home} exec {shlex.join(['chroot', f'--userspec={user}', '--skip-chdir', '/', *argv])}"
