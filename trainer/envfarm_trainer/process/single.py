"""One training process, which takes requests on a pipe."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from envfarm import yielding
from envfarm.errors import EnvfarmError, InputError, TrainerError
from envfarm.policy.seats import Seat
from envfarm.processes import tethered
from envfarm_trainer import messages, torchrun

# -P: a file in the user's folder must not shadow a module.
WORKER = [sys.executable, "-P", "-m", "envfarm_trainer"]
_STDERR_TAIL_BYTES = 64 << 10
MAX_RESPONSE_BYTES = 16 << 20


class TrainingProcess:
    _process: asyncio.subprocess.Process
    _stderr: asyncio.Task[str]
    _title = "the trainer"

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._hold = yielding.hold()

    async def launch(self, environment: dict[str, str]) -> None:
        await self._spawn(WORKER, environment)

    async def ask(
        self, request: messages.Request, on_step: Callable[[int, float], None] | None = None
    ) -> messages.Done:
        async with self._turn:
            try:
                await self._hold.lifted()
                with self._hold.telling(self._stand_still):
                    await self._send(request.line())
                    while isinstance(response := await self._receive(), messages.Progress):
                        if on_step:
                            on_step(response.step, response.loss)
            except BaseException:
                # Otherwise the next request would get this one's response.
                await self.close()
                raise
        if isinstance(response, messages.Failed):
            raise error_of(response)
        return response

    async def close(self) -> None:
        """Kills the process. Whatever it wrote to disk is atomic, so it needs no warning."""
        self._signal(signal.SIGKILL)
        await self._process.wait()
        await asyncio.shield(self._stderr)

    def _stand_still(self, is_held: bool) -> None:
        self._signal(signal.SIGSTOP if is_held else signal.SIGCONT)

    def _signal(self, number: int) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    async def _spawn(self, command: list[str], environment: dict[str, str], *kept: int) -> None:
        self._process = await asyncio.create_subprocess_exec(
            *tethered(command),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=os.environ | environment,
            pass_fds=kept,
            start_new_session=True,
            limit=MAX_RESPONSE_BYTES,
        )
        self._stderr = asyncio.create_task(self._read_stderr())

    async def _send(self, line: bytes) -> None:
        assert self._process.stdin
        if self._process.returncode is None:
            await write(self._process.stdin, line)

    async def _receive(self) -> messages.Response:
        assert self._process.stdout
        if (line := await self._process.stdout.readline()).endswith(b"\n"):
            return messages.RESPONSE.validate_json(line)
        raise await self._own_death()

    async def _own_death(self) -> TrainerError:
        status = await self._process.wait()
        return death(self._title, status, await asyncio.shield(self._stderr))

    async def _read_stderr(self) -> str:
        assert self._process.stderr
        tail = b""
        while chunk := await self._process.stderr.read(_STDERR_TAIL_BYTES):
            tail = (tail + chunk)[-_STDERR_TAIL_BYTES:]
        return tail.decode(errors="replace")


class Seated(TrainingProcess):
    """One rank of several. Whoever placed them ends the others when one fails."""

    def __init__(self, seat: Seat) -> None:
        super().__init__()
        self._seat = seat
        self._title = f"rank {seat.rank} of the trainer"

    async def launch(self, environment: dict[str, str]) -> None:
        environment = environment | self._seat.environment
        if (listener := self._seat.listener) is None:
            await self._spawn(WORKER, environment)
        else:
            await self._spawn(WORKER, environment | {torchrun.LISTENER: str(listener)}, listener)


async def write(writer: asyncio.StreamWriter, line: bytes) -> None:
    with suppress(ConnectionError):  # `_receive` finds out why the process is gone.
        writer.write(line)
        await writer.drain()


def error_of(failed: messages.Failed) -> EnvfarmError:
    return (InputError if failed.bad_input else TrainerError)(failed.message)


def death(who: str, status: int | None, stderr: str) -> TrainerError:
    if status is None:
        ending = "died"
    else:
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    last_words = stderr.strip().rpartition("\n")[2]
    return TrainerError(f"{who} {ending}{last_words and ': '}{last_words}")
