"""Gives names stand-in addresses. The real ones stay on the host, which connects by name."""

import itertools
import struct
from typing import NamedTuple

PORT = 53
MOST_NAMES = 4096

_STAND_IN_PREFIX = bytes([198, 19])
_HEADER_BYTES = 12
_MAX_NAME_BYTES = 255
_MAX_LABEL_BYTES = 63
_ADDRESS_RECORD = b"\0\1\0\1"
_NAME_IN_QUESTION = b"\xc0\x0c"
_ANSWER_FLAGS = 0x8180
_NO_SUCH_NAME = 3
_KEEP_SECONDS = 60


class Query(NamedTuple):
    id: bytes
    question: bytes
    name: str

    @property
    def wants_address(self) -> bool:
        return self.question.endswith(_ADDRESS_RECORD)

    def answer(self, address: bytes) -> bytes:
        record = _NAME_IN_QUESTION + _ADDRESS_RECORD + struct.pack("!IH", _KEEP_SECONDS, 4)
        return self._reply(0, 1) + record + address

    def no_records(self) -> bytes:
        return self._reply(0, 0)

    def no_such_name(self) -> bytes:
        return self._reply(_NO_SUCH_NAME, 0)

    def _reply(self, code: int, records: int) -> bytes:
        return self.id + struct.pack("!5H", _ANSWER_FLAGS | code, 1, records, 0, 0) + self.question


def parse_query(message: bytes) -> Query | None:
    """None unless it is an ordinary query with one question."""
    if len(message) < _HEADER_BYTES or message[2] & 0xF8 or message[4:6] != b"\0\1":
        return None
    body, labels, at = message[_HEADER_BYTES:], [], 0
    while at < min(len(body), _MAX_NAME_BYTES) and 0 < body[at] <= _MAX_LABEL_BYTES:
        labels.append(body[at + 1 : at + 1 + body[at]])
        at += 1 + body[at]
    if at >= _MAX_NAME_BYTES or len(body) < at + 5 or body[at]:
        return None
    return Query(message[:2], body[: at + 5], b".".join(labels).lower().decode("latin-1"))


class StandIns:
    """They outlast a stage and a fork, as programs remember addresses."""

    def __init__(self) -> None:
        self._serial = itertools.count(1)
        self._addresses: dict[str, bytes] = {}
        self._names: dict[bytes, str] = {}

    def address_of(self, name: str) -> bytes:
        # Taken out and put back, so that the first is the one least recently asked for.
        address = self._addresses.pop(name, None) or self._unused_address()
        self._addresses[name], self._names[address] = address, name
        if len(self._addresses) > MOST_NAMES:
            del self._names[self._addresses.pop(next(iter(self._addresses)))]
        return address

    def host_at(self, address: bytes) -> str:
        return self._names.get(address) or ".".join(map(str, address))

    def _unused_address(self) -> bytes:
        addresses = (_STAND_IN_PREFIX + (n % 65536).to_bytes(2) for n in self._serial)
        return next(address for address in addresses if address not in self._names)
