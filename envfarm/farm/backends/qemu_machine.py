"""One QEMU process."""

import asyncio
import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from envfarm.errors import FarmError, GuestError
from envfarm.farm import host
from envfarm.farm.backends.protocol import SavedState
from envfarm.farm.backends.qmp import Monitor
from envfarm.processes import tethered

_MONITOR_SECONDS = 60
_SAVE_SECONDS = 600
_OUTPUT_BYTES = 1 << 16
# KVM reports an instruction that it cannot run as an internal error, and a guest can pick one.
_GUEST_MADE_STATES = ("shutdown", "guest-panicked", "suspended", "internal-error")


def option_value(path: Path) -> str:
    return str(path).replace(",", ",,")


class QemuMachine:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    _monitor: Monitor

    def __init__(self, argv: Sequence[str], memory_mib: int, pass_fds: Sequence[int]) -> None:
        self._memory_mib = memory_mib
        self._output = b""
        with ExitStack() as resources:
            # Neither end blocks, so a guest that makes QEMU chatter fills the pipe and no more.
            self._output_pipe, output_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            resources.callback(os.close, self._output_pipe)
            with open(output_end, "wb") as output:
                self._process = subprocess.Popen(
                    tethered(argv),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=pass_fds,
                    env={"PATH": os.environ.get("PATH", os.defpath)},
                    # Out of reach of Ctrl-C, so that the controller decides when it ends.
                    start_new_session=True,
                )
            self.pid = self._process.pid
            resources.callback(self._process.kill)
            # If the host runs out of memory, losing one VM beats losing the run.
            with suppress(OSError):
                Path(f"/proc/{self.pid}/oom_score_adj").write_text("1000")
            self._exited = _watch(self._process)
            self._resources = resources.pop_all()

    @classmethod
    async def start(cls, argv: list[str], memory_mib: int, pass_fds: Sequence[int] = ()) -> Self:
        with ExitStack() as ours, ExitStack() as theirs:
            sockets, inherited = [], list(pass_fds)
            for name in ("agent", "monitor"):
                near, far = socket.socketpair()
                sockets.append(ours.enter_context(near))
                inherited.append(theirs.enter_context(far).fileno())
                argv = [*argv, "-chardev", f"socket,id={name},fd={far.fileno()}"]
            machine = cls([*argv, "-mon", "chardev=monitor,mode=control"], memory_mib, inherited)
            machine._resources.push(ours.pop_all())
        try:
            await machine._connect(*sockets)
        except (FarmError, TimeoutError):
            failure = await machine._describe_failure()
            await machine.close()
            raise FarmError(f"QEMU did not start: {failure}") from None
        except BaseException:
            await machine.close()
            raise
        return machine

    async def _connect(self, agent: socket.socket, monitor: socket.socket) -> None:
        self.reader, self.writer = await asyncio.open_unix_connection(sock=agent)
        self._resources.callback(self.writer.transport.abort)
        self._monitor = Monitor(*await asyncio.open_unix_connection(sock=monitor))
        self._resources.callback(self._monitor.close)
        async with asyncio.timeout(_MONITOR_SECONDS):
            await self._monitor.call("qmp_capabilities")
            while await self.status() == "inmigrate":
                await asyncio.sleep(0.002)

    async def status(self) -> str:
        return str((await self._monitor.call("query-status"))["status"])

    def output(self) -> str:
        """What QEMU has printed, and the guest's console if it was booted and not restored."""
        with suppress(BlockingIOError):
            self._output += os.read(self._output_pipe, _OUTPUT_BYTES)
        self._output = self._output[-_OUTPUT_BYTES:]
        return self._output.decode(errors="replace")

    async def save(self, state: SavedState) -> None:
        call = self._monitor.call
        try:
            async with asyncio.timeout(_SAVE_SECONDS):
                await call("stop")
                # Despite its name this needs no Xen: it writes all state except memory.
                await call("xen-save-devices-state", filename=str(state.devices), live=False)
                await call(
                    "pmemsave", val=0, size=self._memory_mib << 20, filename=str(state.memory)
                )
                await call("cont")
        except TimeoutError:
            raise FarmError("QEMU did not finish a snapshot") from None
        await host.run([host.require("fallocate"), "--dig-holes", state.memory])

    async def is_running(self) -> bool:
        try:
            async with asyncio.timeout(_MONITOR_SECONDS):
                return await self.status() == "running"
        except (FarmError, TimeoutError):
            return False

    async def blame(self, symptom: str) -> GuestError | FarmError:
        """A guest cannot end QEMU: when it shuts down, QEMU only pauses. So QEMU's exit is ours."""
        try:
            async with asyncio.timeout(_MONITOR_SECONDS):
                status = await self.status()
        except (FarmError, TimeoutError):
            return FarmError(f"the VM was lost: {await self._describe_failure()}")
        if status in _GUEST_MADE_STATES:
            return GuestError(f"the machine shut down or crashed{self._last_words()}")
        if status == "running":
            return GuestError(f"the machine {symptom}")
        return FarmError(f"the VM was lost: QEMU is in the state {status}{self._last_words()}")

    async def _describe_failure(self) -> str:
        await asyncio.wait([self._exited], timeout=1)
        code = self._process.returncode
        if code is None:
            return "QEMU does not answer"
        if code < 0:
            return f"QEMU was ended by {signal.Signals(-code).name}"
        return f"QEMU exited with status {code}{self._last_words()}"

    def _last_words(self) -> str:
        lines = self.output().strip().splitlines()
        # A kernel panic buries the agent's own error, which is the useful line.
        cause = next((line for line in lines if "Error: " in line), lines[-1] if lines else "")
        return f": {cause.strip()}" if cause else ""

    async def close(self) -> None:
        self._process.kill()
        self._resources.close()
        await asyncio.shield(self._exited)


def _watch(process: subprocess.Popen[bytes]) -> asyncio.Future[None]:
    """Reaps the process when it exits. asyncio's own subprocesses cost a thread each."""
    loop = asyncio.get_running_loop()
    exited = loop.create_future()
    descriptor = os.pidfd_open(process.pid)

    def reap() -> None:
        loop.remove_reader(descriptor)
        os.close(descriptor)
        process.wait()
        exited.set_result(None)

    loop.add_reader(descriptor, reap)
    return exited
