"""A running clone, as users and tools drive it."""

import copy
import errno
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from os import PathLike
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel, Field

from envfarm.errors import FarmError, GuestError, StartError
from envfarm.farm.accounts import find_account
from envfarm.farm.backends.protocol import Capability, MachineSpec
from envfarm.farm.context import Context
from envfarm.farm.line import parse
from envfarm.farm.link import Link
from envfarm.farm.parcels import run_in_parts
from envfarm.farm.snapshot import Saved, Snapshot
from envfarm.guest.protocol import Header, Reply
from envfarm.scratch import Scratch
from envfarm.task import TESTS

if TYPE_CHECKING:
    from envfarm.farm.ssh.access import Access

CHUNK_BYTES = 1 << 20
MAX_OUTPUT_BYTES = 2 << 20
"""Of each stream, unless the caller asks for more."""
_MOST_ACCOUNT_BYTES = 4 << 20


@dataclass(frozen=True)
class ExecResult:
    exit_code: int
    """128 plus the signal's number if a signal ended the command."""
    stdout: bytes
    stderr: bytes
    timed_out: bool
    truncated: bool
    """A stream was longer than `max_output`, and its middle was replaced by a note."""


class StandbyError(StartError):
    """`last_words` is the last line that the program wrote to stderr."""

    def __init__(self, program: str, last_words: str) -> None:
        super().__init__(program, last_words)
        self.last_words = last_words

    def __str__(self) -> str:
        return "{} ended before it stood by: {}".format(*self.args)


class _Exited(BaseModel):
    exit_code: int = Field(ge=0, le=255)
    split: int = Field(ge=0)
    cut: bool


class VM:
    """Relative paths and commands start in the workspace. Calls act as the task's user.

    A call raises `OSError` as a local one would, `GuestError` if code in the guest wrecked it,
    and `FarmError` if the host lost it.
    """

    def __init__(self, link: Link, spec: MachineSpec, backend: str, can: Capability) -> None:
        """`backend` is the fingerprint for its snapshots."""
        self.link = link
        self.origin: Snapshot | None = None
        self._spec = spec
        self._backend = backend
        self._can = can

    @property
    def workspace(self) -> str:
        """The task's `workdir`, else its image's `WORKDIR`, else /workspace."""
        return self.link.context.workspace

    @property
    def can_fork(self) -> bool:
        return Capability.MEMORY_SNAPSHOTS in self._can

    @property
    def most_output(self) -> int:
        """The largest `max_output`. The guest's agent holds both streams in the VM's memory."""
        return (self._spec.memory_mib << 20) // 16

    def absolute(self, path: str) -> str:
        return posixpath.join(self.workspace, path)

    def as_root(self) -> Self:
        """The same machine, with root's rights."""
        context = self.link.context
        return self._seen_with(context.with_user(None)) if context.user else self

    async def as_user(self, user: str) -> Self:
        """The same machine, with that user's rights. Raises `ValueError` for no such user."""
        return self._seen_with(await self._context_of(user))

    async def within(self, context: Context) -> Self:
        """The same machine, with that context. Raises `ValueError` for no such user. Not public."""
        if (user := context.user) and not context.account:
            if Capability.USERS not in self._can:
                raise StartError(f"this backend has no user but root, so not {user!r}; use a VM")
            files = [await self._read_accounts(path) for path in ("/etc/passwd", "/etc/group")]
            context = replace(context, account=find_account(user, *files))
        return self._seen_with(context)

    def _seen_with(self, context: Context) -> Self:
        view = copy.copy(self)
        view.link = copy.copy(self.link)
        view.link.context = context
        return view

    async def _read_accounts(self, path: str) -> str:
        try:
            _, data = await self.link.call("read", path=path, offset=0, size=_MOST_ACCOUNT_BYTES)
        except OSError:
            return ""
        return data.decode(errors="replace")

    async def _context_of(self, user: str) -> Context:
        try:
            return (await self.within(self.link.context.with_user(user))).link.context
        except ValueError as error:
            if self.origin and self.origin.saved.is_untrusted:
                raise GuestError(str(error)) from None
            raise

    async def exec(
        self,
        command: str | Sequence[str],
        *,
        timeout: float = 120,
        stdin: bytes = b"",
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        max_output: int = MAX_OUTPUT_BYTES,
    ) -> ExecResult:
        """Runs a string with bash, else sh, or a list as it is. A timeout kills all it started."""
        if not 0 <= max_output <= self.most_output:
            raise ValueError(f"max_output must be from 0 to {self.most_output}")
        if len(stdin) > (most_input := (self._spec.memory_mib << 20) // 4):
            raise ValueError(f"stdin is over {most_input >> 20} MiB, a quarter of the VM's memory")
        context = self.link.context if user is None else await self._context_of(user)
        folder = self.absolute(cwd) if cwd else self.workspace
        request = _exec_request(command, folder, max_output) | context.for_program(env or {})
        if max_output > MAX_OUTPUT_BYTES or len(stdin) > CHUNK_BYTES:
            return _result(*await run_in_parts(self.link, request, stdin, timeout))
        return _result(*await self.link.run(request, stdin, timeout))

    async def resume(self, *, timeout: float = 120, stdin: bytes = b"") -> ExecResult:
        """Lets the snapshot's standby program go on, and waits for it as `exec` would."""
        return _result(*await self.link.run({"op": "resume"}, stdin, timeout))

    async def read(self, path: str, *, max_bytes: int = 256 << 20) -> bytes:
        data = bytearray()
        while True:
            _, chunk = await self.link.call_as_user(
                "read", path=self.absolute(path), offset=len(data), size=CHUNK_BYTES
            )
            data += chunk
            if len(data) > max_bytes:
                raise OSError(errno.EFBIG, f"Larger than {max_bytes} bytes", path)
            if len(chunk) < CHUNK_BYTES:
                return bytes(data)

    async def write(self, path: str, data: bytes) -> None:
        """Creates missing folders. A file that exists keeps its mode, and outlives a full disk."""
        for offset in range(0, max(len(data), 1), CHUNK_BYTES):
            chunk = data[offset : offset + CHUNK_BYTES]
            await self.link.call_as_user(
                "write", chunk, path=self.absolute(path), offset=offset, size=len(data)
            )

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
        if not self.can_fork or self.origin is None:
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
    if vm.link.context.user:
        # A test runner needs the folder before the tests are in it, and only root can make it.
        await vm.link.call("put", root=TESTS, entries=[], age=0)
    # It starts outside the workspace, whose files could otherwise shadow its own.
    env = {"ENVFARM_WORKSPACE": vm.workspace}
    request = _exec_request(argv, "/", MAX_OUTPUT_BYTES) | vm.link.context.for_program(env)
    reply, timed_out = await vm.link.run(request | {"standby": True}, b"", timeout)
    if not reply[0].get("standing_by"):
        lines = _result(reply, timed_out).stderr.decode(errors="replace").strip().splitlines()
        raise StandbyError(argv[0], lines[-1] if lines else "no output")


def _exec_request(command: str | Sequence[str], cwd: str, max_output: int) -> Header:
    argv = command if isinstance(command, str) else list(command)
    return {"op": "exec", "argv": argv, "cwd": cwd, "max_output": max_output}


def _result(reply: Reply, timed_out: bool) -> ExecResult:
    header, output = reply
    exited = parse(_Exited, header)
    stdout, stderr = output[: exited.split], output[exited.split :]
    return ExecResult(exited.exit_code, stdout, stderr, timed_out, exited.cut)
