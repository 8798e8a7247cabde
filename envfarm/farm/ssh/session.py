"""A program in a guest, joined to a client's input and output while it runs."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from pydantic import BaseModel, Field

from envfarm.farm.line import parse
from envfarm.farm.ssh.tasks import running
from envfarm.farm.ssh.visit import Number, Sink, Source, Visit, copy
from envfarm.farm.streams import Stream

_DEFAULT_SIZE = (80, 24)
_LARGEST_SIZE = 0xFFFF


@dataclass(frozen=True)
class Terminal:
    kind: str
    size: Sequence[int]
    """Columns, then rows."""
    flags: list[tuple[int, int, bool]] = field(default_factory=list)
    """The index of a word of termios flags, a mask, and whether to set it."""
    characters: list[tuple[int, int]] = field(default_factory=list)
    """The index of a control character, and its code."""


class _Started(BaseModel):
    session: Number
    streams: tuple[Number] | tuple[Number, Number, Number]


class _Exited(BaseModel):
    exit_code: int = Field(ge=0, le=255)
    split: int = Field(ge=0)


class Session:
    def __init__(self, visit: Visit, started: _Started) -> None:
        self._visit = visit
        self._number = started.session
        self._input, *outputs = (Stream(visit.link, number) for number in started.streams)
        self._has_terminal = not outputs
        self._outputs = outputs or [self._input]

    async def run(self, stdin: Source, stdout: Sink, stderr: Sink) -> int:
        """The exit status, once all the output has been passed on."""
        drains = map(_drain, self._outputs, (stdout, stderr))
        async with running(self._feed(stdin), *drains) as (_, *draining):
            header, last = await self._visit.link.poll("session_wait", session=self._number)
            exited = parse(_Exited, header)
            await asyncio.gather(*draining)
        for sink, data in ((stdout, last[: exited.split]), (stderr, last[exited.split :])):
            with suppress(OSError):
                await sink(data)
        return exited.exit_code

    async def resize(self, size: Sequence[int]) -> None:
        await self._visit.tell("session_resize", stream=self._input.number, size=_usable(size))

    async def signal(self, number: int) -> None:
        """It goes to the program's process group."""
        await self._visit.tell("session_signal", session=self._number, number=number)

    async def _feed(self, stdin: Source) -> None:
        with suppress(OSError):
            await copy(stdin, self._input.write)
        if not self._has_terminal:
            await self._input.close()


@asynccontextmanager
async def open_session(
    visit: Visit,
    command: str | Sequence[str] | None,
    terminal: Terminal | None,
    env: Mapping[str, str],
    ends_at_exit: bool,
) -> AsyncIterator[Session]:
    """With no command, a login shell. It is hung up when the block ends.

    Without `ends_at_exit`, its output goes on until all that it started has closed that too.
    """
    context = visit.link.context
    env = {**env, "TERM": terminal.kind} if terminal and terminal.kind else env
    header, _ = await visit.link.call(
        "session_start",
        visitor=visit.number,
        argv=command,
        cwd=context.workspace,
        **context.for_program(env),
        terminal=terminal and _settings(terminal),
        ends_at_exit=ends_at_exit,
    )
    started = parse(_Started, header)
    try:
        yield Session(visit, started)
    finally:
        await visit.tell("session_hang_up", session=started.session)


async def _drain(output: Stream, sink: Sink) -> None:
    try:
        await copy(output.read, sink)
    except OSError:
        # If nobody is reading, the program learns so as it would from a pipe.
        await output.close()


def _settings(terminal: Terminal) -> dict[str, object]:
    size = _usable(terminal.size)
    return {"size": size, "flags": terminal.flags, "characters": terminal.characters}


def _usable(size: Sequence[int]) -> list[int]:
    pairs = zip(size, _DEFAULT_SIZE, strict=False)
    return [min(given, _LARGEST_SIZE) or default for given, default in pairs]
