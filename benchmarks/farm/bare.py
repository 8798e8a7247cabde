"""The baseline: QEMU restored by hand, with blocking sockets and no farm around it.

It has the farm's guest and all of the farm's tuning, and leaves out what the farm adds for safety:
the seccomp sandbox, the tie to its parent, admission, deadlines, the clock and the reseeding.
"""

import ctypes
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from envfarm import Farm
from envfarm.farm.snapshot import Snapshot
from envfarm.guest import protocol
from envfarm.paths import home

_PR_SET_THP_DISABLE = 41
_PING = protocol.encode(1, {"op": "ping"})


class BareVm:
    def __init__(self, pid: int, agent: BinaryIO, monitor: BinaryIO) -> None:
        self.pid = pid
        self.restore_seconds = 0.0
        self._agent = agent
        self._monitor = monitor

    def command(self, name: str, **arguments: object) -> Any:
        self._monitor.write(json.dumps({"execute": name, "arguments": arguments}).encode())
        self._monitor.flush()
        while "return" not in (message := json.loads(self._monitor.readline())):
            assert "error" not in message, message
        return message["return"]

    def ping(self) -> None:
        self._agent.write(_PING)
        self._agent.flush()
        _, size, _ = protocol.decode_prefix(self._agent.read(protocol.PREFIX.size))
        assert self._agent.read(size) == b"{}"


@dataclass(frozen=True)
class BareQemu:
    argv: list[str]
    snapshot: Snapshot
    empty_layer: bytes

    @contextmanager
    def restore(self) -> Iterator[BareVm]:
        """Its files are put in place before the timing starts."""
        saved = self.snapshot.saved
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=home())))
            for file in saved.folder.path.iterdir():
                (folder / file.name).symlink_to(file)
            (folder / "image").symlink_to(saved.spec.image.disk)
            (folder / "disk").write_bytes(self.empty_layer)
            started = time.perf_counter()
            vm = self._start(folder, stack)
            vm.ping()
            vm.restore_seconds = time.perf_counter() - started
            yield vm

    def _start(self, folder: Path, stack: ExitStack) -> BareVm:
        devices = stack.enter_context((folder / "devices").open("rb")).fileno()
        argv, inherited, streams = list(self.argv), [devices], []
        with ExitStack() as theirs:
            for name in ("agent", "monitor"):
                near, far = socket.socketpair()
                streams.append(stack.enter_context(stack.enter_context(near).makefile("rwb")))
                inherited.append(theirs.enter_context(far).fileno())
                argv += ["-chardev", f"socket,id={name},fd={far.fileno()}"]
            ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
            process = stack.enter_context(subprocess.Popen(argv, cwd=folder, pass_fds=inherited))
        stack.callback(process.kill)
        vm = BareVm(process.pid, *streams)  # type: ignore[arg-type]
        vm.command("qmp_capabilities")
        vm.command("migrate-incoming", uri=f"fd:{devices}")
        return vm


async def bare_qemu() -> BareQemu:
    """Copies the command line of one of the farm's clones, so that the two cannot drift apart."""
    async with Farm("qemu") as farm, farm.restore(snapshot := await farm.snapshot("python")) as vm:
        clone = psutil.Process(vm.link.machine.pid)
        argv, layer = clone.cmdline(), Path(clone.cwd(), "disk").read_bytes()
    left_out = ("-sandbox", "-chardev")
    kept = [word for before, word in pairwise(["", *argv]) if not {before, word} & {*left_out}]
    return BareQemu(kept, snapshot, layer)
