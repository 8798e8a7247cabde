"""One sample's VM, under the contract of Inspect's `SandboxEnvironment`.

Inspect shows the model a fixed list of exceptions, and makes any other a sample error. So all that
a model can cause becomes one from that list, and a `FarmError` never does.
"""

import errno
import math
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
)

from envfarm.adapters.inspect_provider import EnvfarmProvider
from envfarm.errors import FarmError, GuestError, StartError
from envfarm.farm.vm import VM

_CANNOT_RUN = 126
_NOT_FOUND = 127
_DENIED = f"cannot start the command: [Errno {errno.EACCES}]"
_LEAD_NOWHERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class _NoSuchUser(SandboxUserUnsupportedError):  # type: ignore[misc]
    pass


class VmSandbox(EnvfarmProvider):
    def __init__(self, vm: VM, stack: AsyncExitStack) -> None:
        """`stack` ends the VM."""
        super().__init__()
        self.vm = vm
        self.fault: FarmError | None = None
        self._stack = stack
        self._logins: dict[str | None, str] = {}

    async def close(self) -> None:
        await self._stack.aclose()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """The last two are moot: load does not count against a deadline, and calls take slots."""
        limit = min(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE, self.vm.most_output)
        with self._blaming():
            try:
                vm = await self._as(user)
            except _NoSuchUser as error:
                return ExecResult(False, _CANNOT_RUN, "", f"{error}\n")
            result = await vm.exec(
                cmd,
                stdin=_as_bytes(input or b""),
                cwd=cwd,
                env=env,
                timeout=math.inf if timeout is None else timeout,
                max_output=limit,
            )
        stdout, stderr = (data.decode(errors="replace") for data in (result.stdout, result.stderr))
        if result.timed_out:
            message = f"Command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, stdout + stderr or None, reason="command")
        if result.truncated:
            raise OutputLimitExceededError(_in_words(limit), stdout + stderr)
        if result.exit_code == _NOT_FOUND and stderr.startswith(_DENIED):
            raise PermissionError(errno.EACCES, stderr.strip())
        return ExecResult(result.exit_code == 0, result.exit_code, stdout, stderr)

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with self._blaming():
            try:
                data = await (await self._as(user)).read(file, max_bytes=limit)
            except OSError as error:
                if error.errno == errno.EFBIG:
                    in_words = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
                    raise OutputLimitExceededError(in_words, None) from None
                raise _file_error(error, file) from None
        return data.decode() if text else data

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with self._blaming():
            try:
                await (await self._as(user)).write(file, _as_bytes(contents))
            except OSError as error:
                raise _file_error(error, file) from None

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        if self.vm.link.residence.line.lost:
            raise ConnectionError("the sample's VM has ended")
        if user not in self._logins:
            gateway = (await self._as(user)).ssh()
            self._logins[user] = (await self._stack.enter_async_context(gateway)).command
        return SandboxConnection(type="envfarm", command=self._logins[user])

    async def _as(self, user: str | None) -> VM:
        if user == "":
            raise _NoSuchUser("a user's name cannot be empty")
        try:
            return self.vm if user is None else await self.vm.as_user(user)
        except ValueError as error:
            raise _NoSuchUser(str(error)) from None
        except StartError as error:
            raise SandboxUserUnsupportedError(str(error)) from None

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except GuestError as error:
            raise SandboxUnavailableError(str(error)) from None
        except FarmError as error:
            self.fault = self.fault or error
            raise


def _as_bytes(content: str | bytes) -> bytes:
    """A model's JSON can hold half of a surrogate pair."""
    return content.encode(errors="replace") if isinstance(content, str) else content


def _in_words(limit: int) -> str:
    is_inspects = limit == SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
    return SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR if is_inspects else f"{limit} bytes"


def _file_error(error: OSError, file: str) -> OSError:
    """The nearest that Inspect knows, with the true cause: a full disk, a pipe, a loop of links."""
    kind: type[OSError] = PermissionError
    if error.errno in _LEAD_NOWHERE:
        kind = FileNotFoundError
    elif error.errno == errno.EISDIR:
        kind = IsADirectoryError
    return kind(error.errno, error.strerror, file)
