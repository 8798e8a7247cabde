"""A training process, or several ranks of one, seen from the parent."""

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
from envfarm.scratch import Scratch
from envfarm_trainer import messages, torchrun

# -P: a file in the user's folder must not shadow a module.
_WORKER = [sys.executable, "-P", "-m", "envfarm_trainer"]
_STDERR_TAIL_BYTES = 64 << 10
_MAX_RESPONSE_BYTES = 16 << 20
_TORCHRUN_EXIT_SECONDS = 10


async def start(threads: int | None, ranks: int, seat: Seat | None = None) -> "TrainingProcess":
    # The tokenizers library has a thread pool of its own.
    limits = {"RAYON_NUM_THREADS": str(threads)} if threads else {}
    process = _Seated(seat) if seat else TrainingProcess() if ranks == 1 else _Torchrun(ranks)
    try:
        await process.launch(limits)
    except OSError as error:
        raise TrainerError(f"cannot start the trainer: {error}") from None
    return process


class TrainingProcess:
    _process: asyncio.subprocess.Process
    _stderr: asyncio.Task[str]
    _title = "the trainer"

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._hold = yielding.hold()

    async def launch(self, environment: dict[str, str]) -> None:
        await self._spawn(_WORKER, environment)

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
            raise _error(response)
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
            limit=_MAX_RESPONSE_BYTES,
        )
        self._stderr = asyncio.create_task(self._read_stderr())

    async def _send(self, line: bytes) -> None:
        assert self._process.stdin
        if self._process.returncode is None:
            await _write(self._process.stdin, line)

    async def _receive(self) -> messages.Response:
        assert self._process.stdout
        if (line := await self._process.stdout.readline()).endswith(b"\n"):
            return messages.RESPONSE.validate_json(line)
        raise await self._own_death()

    async def _own_death(self) -> TrainerError:
        status = await self._process.wait()
        return _death(self._title, status, await asyncio.shield(self._stderr))

    async def _read_stderr(self) -> str:
        assert self._process.stderr
        tail = b""
        while chunk := await self._process.stderr.read(_STDERR_TAIL_BYTES):
            tail = (tail + chunk)[-_STDERR_TAIL_BYTES:]
        return tail.decode(errors="replace")


class _Seated(TrainingProcess):
    """One rank of several. Whoever placed them ends the others when one fails."""

    def __init__(self, seat: Seat) -> None:
        super().__init__()
        self._seat = seat
        self._title = f"rank {seat.rank} of the trainer"

    async def launch(self, environment: dict[str, str]) -> None:
        environment = environment | self._seat.environment
        if (listener := self._seat.listener) is None:
            await self._spawn(_WORKER, environment)
        else:
            await self._spawn(_WORKER, environment | {torchrun.LISTENER: str(listener)}, listener)


class _Torchrun(TrainingProcess):
    """The first failure ends all ranks, as the others may be waiting for that one."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self._ranks = ranks
        self._writers: list[asyncio.StreamWriter] = []
        self._listeners: list[asyncio.Task[None]] = []
        self._ready = asyncio.Event()
        self._lines: asyncio.Queue[tuple[int | None, bytes]] = asyncio.Queue()
        """With their ranks. An empty one tells of a rank's end, or with no rank, of torchrun's."""
        self._done: dict[int | None, messages.Done] = {}
        self._failure: EnvfarmError | None = None

    async def launch(self, environment: dict[str, str]) -> None:
        self._scratch = Scratch()
        folder = self._scratch.path
        with torchrun.address(folder) as path:
            self._server = await asyncio.start_unix_server(
                self._accept, path, limit=_MAX_RESPONSE_BYTES
            )
        environment = environment | torchrun.environment(self._ranks, folder)
        await self._spawn(torchrun.command(_WORKER, self._ranks, folder), environment)
        self._stderr.add_done_callback(self._on_exit)

    async def close(self) -> None:
        self._failure = self._failure or TrainerError("the trainer is not open")
        await super().close()
        self._server.close()
        await asyncio.shield(asyncio.gather(*self._listeners))
        self._scratch.remove()

    def _stand_still(self, is_held: bool) -> None:
        """Ranks yield only between requests, as they give up on one that keeps them waiting."""

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._listeners.append(asyncio.create_task(self._listen(reader, writer)))
        self._writers.append(writer)
        if len(self._writers) == self._ranks:
            self._ready.set()

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        rank = None
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            rank = int(await reader.readuntil())
            while True:
                self._lines.put_nowait((rank, await reader.readuntil()))
        self._lines.put_nowait((rank, b""))
        writer.close()

    def _on_exit(self, _: object) -> None:
        self._lines.put_nowait((None, b""))
        self._ready.set()

    async def _send(self, line: bytes) -> None:
        if self._failure:
            raise self._failure
        await self._ready.wait()
        for writer in self._writers:
            await _write(writer, line)

    async def _receive(self) -> messages.Response:
        """The first rank's progress, or its result once every rank is done."""
        while True:
            rank, line = await self._lines.get()
            response = messages.RESPONSE.validate_json(line) if line else None
            if isinstance(response, messages.Done):
                self._done[rank] = response
                if len(self._done) == self._ranks:
                    done, self._done = self._done[0], {}
                    return done
            elif isinstance(response, messages.Progress):
                return response
            else:
                self._failure = _error(response) if response else await self._death_of(rank)
                raise self._failure

    async def _death_of(self, rank: int | None) -> TrainerError:
        if rank is None:
            return await self._own_death()
        summary = ""
        with suppress(TimeoutError):
            summary = await asyncio.wait_for(asyncio.shield(self._stderr), _TORCHRUN_EXIT_SECONDS)
        log = torchrun.log(self._scratch.path, rank).read_text(errors="replace")
        return _death(f"rank {rank} of the trainer", torchrun.exit_status(summary, rank), log)


async def _write(writer: asyncio.StreamWriter, line: bytes) -> None:
    with suppress(ConnectionError):  # `_receive` finds out why the process is gone.
        writer.write(line)
        await writer.drain()


def _error(failed: messages.Failed) -> EnvfarmError:
    return (InputError if failed.bad_input else TrainerError)(failed.message)


def _death(who: str, status: int | None, stderr: str) -> TrainerError:
    if status is None:
        ending = "died"
    else:
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    last_words = stderr.strip().rpartition("\n")[2]
    return TrainerError(f"{who} {ending}{last_words and ': '}{last_words}")
