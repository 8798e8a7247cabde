"""The interface between the farm and a program that runs VMs.

A saved machine is a folder of files that never change. Only its backend knows what they mean.
Methods raise `FarmError` or `OSError`, and the farm never calls two of one machine's at once,
except `is_running`, `blame` and `close`.
"""

import socket
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from enum import Flag, auto
from pathlib import Path
from typing import Protocol, runtime_checkable

from envfarm.errors import FarmError, GuestError
from envfarm.farm.images import Image
from envfarm.farm.runtime import Runtime


class Capability(Flag):
    ISOLATION = auto()
    """Its own kernel, with enforced sizes. Only then may the guest be hostile."""
    MEMORY_SNAPSHOTS = auto()
    """A snapshot holds memory and processes, and not only files. Forks and parking need it."""
    USERS = auto()
    """It has users other than root."""


@dataclass(frozen=True)
class MachineSpec:
    runtime: Runtime
    image: Image
    cpus: int
    memory_mib: int
    disk_mib: int


class Machine(Protocol):
    """One guest. It keeps its files in a scratch folder, and needs none of its snapshot's."""

    @property
    def pid(self) -> int:
        """The process that runs the guest. To park it, the farm stops this with a signal."""

    def pids(self) -> list[int]:
        """The processes whose memory and CPU time are the guest's."""

    async def connect(self) -> socket.socket | None:
        """A socket to the agent, or None if the last one still stands.

        Called at the start, and after each `save`, `revive` or failed `hibernate`.
        """

    async def save(self, folder: Path, lasting: bool) -> None:
        """Writes a snapshot into an empty folder. The guest goes on, even if that fails.

        A lasting one is for many clones, so it is worth making small and shareable.
        """

    async def hibernate(self) -> None:
        """Writes what has changed to disk, and ends the process. On failure the guest goes on."""

    async def revive(self) -> None:
        """Starts a hibernated guest again, where it left off."""

    def check(self) -> None:
        """Runs after each reply. Raises if the host let the guest down, as with a full disk."""

    async def is_running(self) -> bool:
        """Asked when the guest looks idle, to tell a sleeping one from one that shut down."""

    async def blame(self, symptom: str) -> GuestError | FarmError:
        """Finds out whose fault it is that the agent stopped answering."""

    async def close(self) -> None:
        """Ends the guest and removes its files, even if this is cancelled or repeated."""


@runtime_checkable
class Pausable(Protocol):
    """A machine that can stop its guest's clock as well."""

    def paused(self) -> AbstractAsyncContextManager[None]:
        """It may be entered at any time. The machine's other methods wait for it, but `close`."""


class Backend(Protocol):
    """Made with no arguments. Its machines must not outlive this process."""

    capabilities: Capability

    async def prepare(self, runtime: Runtime) -> None:
        """Checks that this backend works here, or raises `FarmError`. Called once, first."""

    @property
    def description(self) -> str:
        """What the user is told is running their VMs."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever an earlier snapshot might not restore correctly."""

    async def boot(self, spec: MachineSpec, saved: Path | None = None) -> Machine:
        """Starts with an empty disk, or with a saved machine's.

        Like `restore`, it leaves nothing behind if it fails or is cancelled.
        """

    async def restore(self, spec: MachineSpec, saved: Path) -> Machine: ...
