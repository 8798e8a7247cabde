"""The frames between host and agent: a fixed prefix, a JSON header and raw payload bytes.

A reply carries its request's call id, so calls can overlap. A header with `errno` is a failure,
and one with `busy` says that a process which a caller started is alive.
"""

import json
import struct
from typing import Any

PREFIX = struct.Struct("<III")
MAX_HEADER_BYTES = 8 << 20
MAX_PAYLOAD_BYTES = 8 << 20
STREAM_CHUNK_BYTES = 1 << 18
PARCEL_CHUNK_BYTES = 1 << 20
VSOCK_PORT = 1024
HELLO = b"\x16"
"""Sent and echoed on a new vsock connection, which may be accepted and then reset."""
STARTED = "envfarm agent started"
"""Printed on the console as soon as the agent runs. The boot probe waits for it."""

Header = dict[str, Any]
Reply = tuple[Header, bytes]


def encode(call_id: int, header: Header, payload: bytes = b"") -> bytes:
    text = json.dumps(header).encode()
    _check_sizes(len(text), len(payload))
    return PREFIX.pack(call_id, len(text), len(payload)) + text + payload


def decode_prefix(prefix: bytes) -> tuple[int, int, int]:
    """The call id, the header's size and the payload's size."""
    call_id, header_size, payload_size = PREFIX.unpack(prefix)
    _check_sizes(header_size, payload_size)
    return call_id, header_size, payload_size


def decode_header(text: bytes) -> Header:
    try:
        header = json.loads(text.decode())
    except RecursionError:
        raise ValueError("the header is nested too deeply") from None
    if not isinstance(header, dict):
        raise ValueError("the header is not an object")
    return header


def _check_sizes(header_size: int, payload_size: int) -> None:
    if header_size > MAX_HEADER_BYTES or payload_size > MAX_PAYLOAD_BYTES:
        raise ValueError(f"a frame is over the limit of {MAX_PAYLOAD_BYTES >> 20} MiB")
