"""A running clone, as users and tools drive it."""

import errno
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from envfarm.errors import FarmError, StartError
from envfarm.farm.backends.protocol import MachineSpec
from envfarm.farm.line import parse
from envfarm.farm.link import Link
from envfarm.farm.snapshot import Saved, Snapshot
from envfarm.guest.protocol import Header, Reply
from envfarm.scratch import Scratch
from envfarm.task import WORKSPACE

if TYPE_CHECKING:
    from envfarm.farm.ssh.access import Access

CHUNK_BYTES = 1 << 20
MAX_OUTPUT_BYTES = 2 << 20


@dataclass(frozen=True)
class ExecResult:
    exit_code: int
    """128 plus the signal's number if a signal ended the command."""
    stdout: bytes
    stderr: bytes
    timed_out: bool
    truncated: bool
    """A stream was longer than `max_output`, and its middle was replaced by a note."""


class _Exited(BaseModel):
    exit_code: int = Field(ge=0, le=255)
    split: int = Field(ge=0)
    cut: bool


def absolute(path: str) -> str:
    return posixpath.join(WORKSPACE, path)


class VM:
    """Relative paths and commands start in the workspace.

    A call raises `OSError` as a local one would, `GuestError` if code in the guest wrecked it,
    and `FarmError` if the host lost it.
    """

    def __init__(self, link: Link, spec: MachineSpec, backend: str, can_fork: bool) -> None:
        """`backend` is the fingerprint for its snapshots."""
        self.link = link
        self.origin: Snapshot | None = None
        self._spec = spec
        self._backend = backend
        self._can_fork = can_fork

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        timeout: float = 120,
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
        cwd: str = WORKSPACE,
        max_output: int = MAX_OUTPUT_BYTES,
    ) -> ExecResult:
        """Runs a string with bash, or a list as it is. A timeout kills all that it started."""
        if not 0 <= max_output <= MAX_OUTPUT_BYTES:
            raise ValueError(f"max_output must be from 0 to {MAX_OUTPUT_BYTES}")
        request = _exec_request(command, absolute(cwd), env or {}, max_output)
        return _result(*await self.link.run(request, stdin, timeout))

    async def resume(self, *, timeout: float = 120, stdin: bytes = b"") -> ExecResult:
        """Lets the snapshot's standby program go on, and waits for it as `exec` would."""
        return _result(*await self.link.run({"op": "resume"}, stdin, timeout))

    async def read(self, path: str, *, max_bytes: int = 256 << 20) -> bytes:
        data = bytearray()
        while True:
            _, chunk = await self.link.call(
                "read", path=absolute(path), offset=len(data), size=CHUNK_BYTES
            )
            data += chunk
            if len(data) > max_bytes:
                raise OSError(errno.EFBIG, f"Larger than {max_bytes} bytes", path)
            if len(chunk) < CHUNK_BYTES:
                return bytes(data)

    async def write(self, path: str, data: bytes) -> None:
        """Creates missing folders, and keeps the mode of a file that exists."""
        for offset in range(0, max(len(data), 1), CHUNK_BYTES):
            chunk = data[offset : offset + CHUNK_BYTES]
            await self.link.call("write", chunk, path=absolute(path), append=offset > 0)

    def ssh(
        self,
        *,
        authorized_keys: str | PathLike[str] | None = None,
        host: str = "127.0.0.1",
        port: int = 0,
    ) -> AbstractAsyncContextManager["Access"]:
        """Serves SSH into this VM, for the keys in a file or else for a throwaway key."""
        from envfarm.farm.ssh.gateway import serve
        from envfarm.farm.ssh.settings import read_settings

        return serve(self, read_settings(authorized_keys, host, port))

    async def snapshot(self) -> Snapshot:
        """Captures memory, processes and disk. This VM goes on; restore the result to fork it."""
        if not self._can_fork or self.origin is None:
            raise FarmError("this backend cannot fork a running machine")
        return replace(self.origin, saved=await self.save(), workspace={})

    async def save(self) -> Saved:
        """As much of this machine as its backend can save. Not public."""
        try:
            saved = Saved(self._spec, folder := Scratch(), self._backend)
        except OSError as error:
            raise FarmError(f"cannot write a snapshot: {error}") from error
        try:
            await self.link.save(saved.folder.path, lasting=False)
        except BaseException:
            folder.remove()
            raise
        return saved


async def start_standby(vm: VM, argv: Sequence[str], timeout: float) -> None:
    """Starts a program and waits until it has stopped itself with SIGSTOP."""
    request = _exec_request(argv, "/", {}, MAX_OUTPUT_BYTES) | {"standby": True}
    reply, timed_out = await vm.link.run(request, b"", timeout)
    if not reply[0].get("standing_by"):
        lines = _result(reply, timed_out).stderr.decode(errors="replace").strip().splitlines()
        raise StartError(
            f"{argv[0]} ended before it stood by: {lines[-1] if lines else 'no output'}"
        )


def _exec_request(
    command: str | Sequence[str], cwd: str, env: Mapping[str, str], max_output: int
) -> Header:
    argv = command if isinstance(command, str) else list(command)
    return {"op": "exec", "argv": argv, "cwd": cwd, "env": dict(env), "max_output": max_output}


def _result(reply: Reply, timed_out: bool) -> ExecResult:
    header, output = reply
    exited = parse(_Exited, header)
    stdout, stderr = output[: exited.split], output[exited.split :]
    return ExecResult(exited.exit_code, stdout, stderr, timed_out, exited.cut)
