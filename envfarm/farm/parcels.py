"""Runs a command whose input or output may be too large for one frame."""

import secrets
from contextlib import suppress

from pydantic import BaseModel, Field

from envfarm.errors import FarmError, GuestError
from envfarm.farm.line import parse
from envfarm.farm.link import Link
from envfarm.guest.protocol import PARCEL_CHUNK_BYTES, Header, Reply

_NOTE_BYTES = 64


class _Sized(BaseModel):
    size: int = Field(ge=0)


async def run_in_parts(
    link: Link, request: Header, stdin: bytes, timeout: float
) -> tuple[Reply, bool]:
    """As `Link.run`. The transfers do not count against the timeout."""
    parcel = secrets.randbits(63)
    try:
        for offset in range(0, len(stdin), PARCEL_CHUNK_BYTES):
            chunk = stdin[offset : offset + PARCEL_CHUNK_BYTES]
            await link.call("stage", chunk, parcel=parcel, offset=offset)
        (header, first), timed_out = await link.run(request | {"parcel": parcel}, b"", timeout)
        if (size := parse(_Sized, header).size) > 2 * (request["max_output"] + _NOTE_BYTES):
            raise GuestError("the machine sent more output than it was asked for")
        chunks = [first]
        for _ in range(PARCEL_CHUNK_BYTES, size, PARCEL_CHUNK_BYTES):
            chunks.append((await link.call("collect", parcel=parcel))[1][:PARCEL_CHUNK_BYTES])
        return (header, b"".join(chunks)), timed_out
    except BaseException as error:
        with suppress(FarmError, GuestError):
            await link.tell("discard", parcel=parcel)
        if isinstance(error, OSError):
            raise GuestError(f"the machine lost a command's data: {error.strerror}") from None
        raise
