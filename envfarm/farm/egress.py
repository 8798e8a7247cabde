"""A guest's way out. It has no network device: its agent asks, and the host connects for it."""

import logging
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar

from pydantic import BaseModel, Field

from envfarm.errors import FarmError, GuestError
from envfarm.farm.dialer import Dialer, Refused
from envfarm.farm.errands import Errands
from envfarm.farm.line import parse
from envfarm.farm.link import Link
from envfarm.farm.relay import relay
from envfarm.farm.streams import Stream
from envfarm.guest.protocol import Header
from envfarm.network_rules import MAX_NAME_CHARS

_log = logging.getLogger(__name__)

MAX_CONNECTIONS = 128
# More than the connections, so that there is room left to refuse and to look up.
_MOST_REQUESTS = MAX_CONNECTIONS + 32
_REFUSALS_KEPT = 3
_REFUSALS_LOGGED = 100

refusal_log: ContextVar[list[str] | None] = ContextVar("refusal_log", default=None)
"""Set it to a list, to collect the refusals of the VMs that are restored from then on."""


class _Request(BaseModel, strict=True):
    number: int = Field(ge=0, lt=2**63)
    host: str = Field(max_length=MAX_NAME_CHARS)
    port: int | None = Field(ge=0, lt=65536)
    """None for a lookup."""


class _Opened(BaseModel, strict=True):
    stream: int = Field(ge=0, lt=2**63)


@asynccontextmanager
async def egress(link: Link, allowed: Sequence[str]) -> AsyncIterator[Sequence[str]]:
    """For a VM that ends with the block. Leaving does not call it, as it may be hibernated.

    Yields the latest refusals, in words, which it keeps up to date.
    """
    if not allowed:
        yield ()
        return
    gateway = _Gateway(link, Dialer(allowed))
    try:
        await link.call("network_up")
    except OSError as error:
        raise FarmError(f"cannot give the VM a network: {error.strerror}") from None
    gateway.open()
    try:
        yield gateway.refusals
    finally:
        await gateway.close()


@asynccontextmanager
async def temporary_egress(link: Link, allowed: Sequence[str]) -> AsyncIterator[Sequence[str]]:
    """For a VM that goes on with no network."""
    async with egress(link, allowed) as refusals:
        yield refusals
    if allowed:
        await link.call("network_down")


class _Gateway:
    def __init__(self, link: Link, dialer: Dialer) -> None:
        self.refusals: deque[str] = deque(maxlen=_REFUSALS_KEPT)
        self._link = link
        self._dialer = dialer
        self._errands = Errands(_MOST_REQUESTS, self._on_failure)
        self._connections = 0

    def open(self) -> None:
        self._errands.start(self._take_requests())

    async def close(self) -> None:
        await self._errands.close()

    def _on_failure(self, error: BaseException) -> None:
        if isinstance(error, GuestError | FarmError):
            self._link.residence.line.end(error)
        elif not isinstance(error, OSError):
            # A guest that went on with no network would be scored for the farm's fault.
            self._link.residence.line.end(FarmError(f"the VM's network failed: {error!r}"))

    async def _take_requests(self) -> None:
        """While this waits, the VM may be parked or hibernated."""
        while await self._errands.room.acquire():
            request = parse(_Request, (await self._link.poll("network_request"))[0])
            self._errands.start(self._serve(request))

    async def _serve(self, request: _Request) -> None:
        async with self._link.pinned():
            try:
                if request.port is None:
                    await self._dialer.find(request.host, None)
                    await self._answer(request, granted=True)
                else:
                    await self._connect(request, request.port)
            except Refused as refusal:
                self._note(request, refusal)
                await self._answer(request, granted=False)

    def _note(self, request: _Request, refusal: Refused) -> None:
        what = "a lookup" if request.port is None else f"port {request.port}"
        _log.debug("network: %s", text := f"refused {what} of {request.host!a}: {refusal}")
        if text not in self.refusals:
            self.refusals.append(text)
            if (log := refusal_log.get()) is not None and len(log) < _REFUSALS_LOGGED:
                log.append(text)

    async def _connect(self, request: _Request, port: int) -> None:
        if self._connections >= MAX_CONNECTIONS:
            raise Refused(f"the VM is at its limit of {MAX_CONNECTIONS} connections")
        self._connections += 1
        try:
            with await self._dialer.connect(request.host, port) as outside:
                opened = parse(_Opened, await self._answer(request, granted=True))
                await relay(Stream(self._link, opened.stream), outside)
        finally:
            self._connections -= 1

    async def _answer(self, request: _Request, granted: bool) -> Header:
        return (await self._link.poll("network_answer", number=request.number, granted=granted))[0]
