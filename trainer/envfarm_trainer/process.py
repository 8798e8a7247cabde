"""A training process, seen from its parent."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from envfarm.errors import InputError, TrainerError
from envfarm.processes import tethered
from envfarm_trainer import messages

_STDERR_TAIL_BYTES = 8192
_MAX_RESPONSE_BYTES = 16 << 20


class TrainingProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self._turn = asyncio.Lock()
        self._last_words = asyncio.create_task(self._read_last_words())

    @classmethod
    async def start(cls, threads: int | None) -> Self:
        # The tokenizers library has a thread pool of its own.
        limits = {"RAYON_NUM_THREADS": str(threads)} if threads else {}
        try:
            process = await asyncio.create_subprocess_exec(
                # -P: a file in the user's folder must not shadow a module.
                *tethered([sys.executable, "-P", "-m", "envfarm_trainer"]),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                env=os.environ | limits,
                start_new_session=True,
                limit=_MAX_RESPONSE_BYTES,
            )
        except OSError as error:
            raise TrainerError(f"cannot start the trainer: {error}") from None
        return cls(process)

    async def ask(
        self, request: messages.Request, on_step: Callable[[int, float], None] | None = None
    ) -> messages.Done:
        async with self._turn:
            try:
                await self._send(request)
                while isinstance(response := await self._receive(), messages.Progress):
                    if on_step:
                        on_step(response.step, response.loss)
            except BaseException:
                # Otherwise the next request would get this one's response.
                await self.close()
                raise
        if isinstance(response, messages.Failed):
            raise (InputError if response.bad_input else TrainerError)(response.message)
        return response

    async def close(self) -> None:
        """Kills the process. Whatever it wrote to disk is atomic, so it needs no warning."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        await self._process.wait()
        await asyncio.shield(self._last_words)

    async def _send(self, request: messages.Request) -> None:
        assert self._process.stdin
        if self._process.returncode is None:
            with suppress(ConnectionError):  # `_receive` finds out why the process is gone.
                self._process.stdin.write(request.line())
                await self._process.stdin.drain()

    async def _receive(self) -> messages.Response:
        assert self._process.stdout
        if (line := await self._process.stdout.readline()).endswith(b"\n"):
            return messages.RESPONSE.validate_json(line)
        status = await self._process.wait()
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        last_words = await asyncio.shield(self._last_words)
        raise TrainerError(f"the trainer {ending}{last_words and ': '}{last_words}")

    async def _read_last_words(self) -> str:
        assert self._process.stderr
        tail = b""
        while chunk := await self._process.stderr.read(_STDERR_TAIL_BYTES):
            tail = (tail + chunk)[-_STDERR_TAIL_BYTES:]
        return tail.decode(errors="replace").strip().rpartition("\n")[2]
