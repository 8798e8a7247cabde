"""The interface between the farm and a program that runs VMs."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from envfarm.errors import FarmError, GuestError
from envfarm.farm.runtime import Runtime


@dataclass(frozen=True)
class MachineSpec:
    runtime: Runtime
    disk: Path | None
    memory_mib: int


@dataclass(frozen=True)
class SavedState:
    """The files of a snapshot. They never change once written."""

    memory: Path
    devices: Path


class Machine(Protocol):
    """One running guest, and the byte stream to its agent."""

    pid: int
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    async def save(self, state: SavedState) -> None:
        """Writes a snapshot, then lets the guest go on."""

    async def is_running(self) -> bool:
        """Asked when the guest looks idle, to tell a sleeping one from one that shut down."""

    async def blame(self, symptom: str) -> GuestError | FarmError:
        """Finds out whose fault it is that the agent stopped answering."""

    async def close(self) -> None:
        """Ends the guest. It ends even if this is cancelled."""


class Backend(Protocol):
    """Made with no arguments. Its machines must not outlive this process."""

    async def prepare(self, runtime: Runtime) -> None:
        """Checks that this backend works here, or raises `FarmError`. Called once, first."""

    @property
    def description(self) -> str:
        """What the user is told is running their VMs."""

    @property
    def fingerprint(self) -> str:
        """Changes whenever an earlier snapshot might not restore correctly."""

    async def boot(self, spec: MachineSpec) -> Machine: ...

    async def restore(self, spec: MachineSpec, state: SavedState) -> Machine: ...
