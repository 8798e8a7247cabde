"""Several ranks under torchrun, which answer as one process."""

import asyncio
from contextlib import suppress

from envfarm.errors import EnvfarmError, TrainerError
from envfarm.scratch import Scratch
from envfarm_trainer import messages, torchrun
from envfarm_trainer.process.single import (
    MAX_RESPONSE_BYTES,
    WORKER,
    TrainingProcess,
    death,
    error_of,
    write,
)

_TORCHRUN_EXIT_SECONDS = 10


class Torchrun(TrainingProcess):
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
                self._accept, path, limit=MAX_RESPONSE_BYTES
            )
        environment = environment | torchrun.environment(self._ranks, folder)
        await self._spawn(torchrun.command(WORKER, self._ranks, folder), environment)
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
            await write(writer, line)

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
                self._failure = error_of(response) if response else await self._death_of(rank)
                raise self._failure

    async def _death_of(self, rank: int | None) -> TrainerError:
        if rank is None:
            return await self._own_death()
        summary = ""
        with suppress(TimeoutError):
            summary = await asyncio.wait_for(asyncio.shield(self._stderr), _TORCHRUN_EXIT_SECONDS)
        log = torchrun.log(self._scratch.path, rank).read_text(errors="replace")
        return death(f"rank {rank} of the trainer", torchrun.exit_status(summary, rank), log)
