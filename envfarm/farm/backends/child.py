"""The host process that runs a guest. It cannot outlive the controller."""

import asyncio
import ctypes
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from envfarm.farm.backends.syscalls import pidfd_open
from envfarm.processes import tethered

_OUTPUT_BYTES = 1 << 16
_PR_SET_THP_DISABLE, _PR_GET_THP_DISABLE = 41, 42

_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


class Child:
    def __init__(
        self, name: str, argv: Sequence[str], folder: Path, pass_fds: Sequence[int] = ()
    ) -> None:
        self._name = name
        self._output = b""
        # Neither end blocks, so a guest that makes it chatter fills the pipe and no more.
        pipe, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._pipe = open(pipe, "rb", buffering=0)  # noqa: SIM115
        try:
            with open(write_end, "wb") as output, _without_huge_pages():
                self._process = subprocess.Popen(
                    tethered(argv),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=pass_fds,
                    cwd=folder,
                    env={"PATH": os.environ.get("PATH", os.defpath)},
                    # Out of reach of Ctrl-C, so that the controller decides when it ends.
                    start_new_session=True,
                )
            self.exited = self._watch()
        except BaseException:
            self._pipe.close()
            raise
        self.pid = self._process.pid
        # If the host runs out of memory, losing one VM beats losing the run.
        with suppress(OSError):
            Path(f"/proc/{self.pid}/oom_score_adj").write_text("1000")

    def _watch(self) -> asyncio.Future[int]:
        """Reaps the process when it exits. asyncio's own subprocesses cost a thread each."""
        loop = asyncio.get_running_loop()
        exited: asyncio.Future[int] = loop.create_future()
        try:
            descriptor = pidfd_open(self._process.pid)
        except OSError:
            self._process.kill()
            self._process.wait()
            raise

        def reap() -> None:
            loop.remove_reader(descriptor)
            os.close(descriptor)
            self.output()
            self._pipe.close()
            exited.set_result(self._process.wait())

        loop.add_reader(descriptor, reap)
        return exited

    def output(self) -> str:
        """The end of what it has printed."""
        if not self._pipe.closed:
            self._output = (self._output + (self._pipe.read(_OUTPUT_BYTES) or b""))[-_OUTPUT_BYTES:]
        return self._output.decode(errors="replace")

    def last_words(self) -> str:
        """The line of its output that explains most, ready to end a message with."""
        lines = self.output().strip().splitlines()
        # A kernel panic buries the agent's own error, which is the useful line.
        cause = next((line for line in lines if "Error: " in line), lines[-1] if lines else "")
        return f": {cause.strip()}" if cause else ""

    async def describe_failure(self) -> str:
        await asyncio.wait([self.exited], timeout=1)
        if not self.exited.done():
            return f"{self._name} does not answer"
        if (code := self.exited.result()) == -signal.SIGBUS:
            return f"{self._name} got SIGBUS: the host's disk is full, or the cache was cut short"
        if code < 0:
            return f"{self._name} was ended by {signal.Signals(-code).name}"
        return f"{self._name} exited with status {code}{self.last_words()}"

    def kill(self) -> None:
        self._process.kill()

    async def end(self) -> None:
        self.kill()
        await asyncio.shield(self.exited)


@contextmanager
def _without_huge_pages() -> Iterator[None]:
    """A child inherits this. Huge pages round each of a VMM's sparse buffers up by megabytes."""
    before = _prctl(_PR_GET_THP_DISABLE, 0, 0, 0, 0)
    _prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
    try:
        yield
    finally:
        _prctl(_PR_SET_THP_DISABLE, int(before > 0), 0, 0, 0)
