"""One QEMU process, and its monitor."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from envfarm.errors import FarmError, GuestError
from envfarm.farm.backends.child import Child
from envfarm.farm.backends.qmp import Monitor

# KVM reports an instruction that it cannot run as an internal error, and a guest can pick one.
_GUEST_MADE_STATES = ("shutdown", "guest-panicked", "suspended", "internal-error")


class QemuProcess:
    def __init__(self, argv: Sequence[str], folder: Path, pass_fds: Sequence[int] = ()) -> None:
        with ExitStack() as ours, ExitStack() as theirs:
            sockets, inherited = [], list(pass_fds)
            for name in ("agent", "monitor"):
                near, far = socket.socketpair()
                sockets.append(ours.enter_context(near))
                inherited.append(theirs.enter_context(far).fileno())
                argv = [*argv, "-chardev", f"socket,id={name},fd={far.fileno()}"]
            argv = [*argv, "-mon", "chardev=monitor,mode=control"]
            self.child = Child("QEMU", argv, folder, inherited)
            ours.pop_all()
        self.agent: socket.socket | None = sockets[0]
        """Until a caller takes it."""
        self.monitor = Monitor(sockets[1])

    async def status(self) -> str:
        return str((await self.monitor.call("query-status"))["status"])

    async def load_devices(self, descriptor: int) -> None:
        await self.monitor.call("migrate-incoming", uri=f"fd:{descriptor}")
        while await self.status() == "inmigrate":
            await asyncio.sleep(0.001)

    async def is_running(self) -> bool:
        try:
            return await self.status() == "running"
        except FarmError:
            return False

    async def blame(self, symptom: str) -> GuestError | FarmError:
        """A guest cannot end QEMU: when it shuts down, QEMU only pauses. So QEMU's exit is ours."""
        try:
            status = await self.status()
        except FarmError:
            return FarmError(f"the VM was lost: {await self.child.describe_failure()}")
        if status in _GUEST_MADE_STATES:
            return GuestError(f"the machine shut down or crashed{self.child.last_words()}")
        if status == "running":
            return GuestError(f"the machine {symptom}")
        if status == "io-error":
            return FarmError("the VM was lost: the host's disk is full, or has failed")
        return FarmError(f"the VM was lost: QEMU is in the state {status}{self.child.last_words()}")

    async def end(self) -> None:
        self.child.kill()
        self.monitor.close()
        if self.agent:
            self.agent.close()
        await self.child.end()
