"""IPv4 packets, as far as the agent needs them. Each that it makes goes back the way one came.

TCP checksums are neither read nor set: the tunnel tells the kernel not to check them.
"""

import struct

ICMP, TCP, UDP = 1, 6, 17
SYN, RST, ACK = 0x02, 0x04, 0x10
HEADER_BYTES = 20

_LEAST_BYTES = {TCP: HEADER_BYTES + 20}
_FIRST_MULTICAST = 224
_ECHO_REQUEST = 8
_PORT_UNREACHABLE = b"\3\3"


def protocol(packet: bytes) -> int | None:
    """None unless it is whole, for one machine, and IPv4 with no options."""
    if len(packet) < HEADER_BYTES + 8 or len(packet) < _LEAST_BYTES.get(packet[9], 0):
        return None
    is_fragment = packet[6] & 0x3F or packet[7]
    return None if packet[0] != 0x45 or is_fragment or packet[16] >= _FIRST_MULTICAST else packet[9]


def destination(packet: bytes) -> bytes:
    return packet[16:20]


def destination_port(packet: bytes) -> int:
    return int.from_bytes(packet[22:24])


def flow(packet: bytes) -> bytes:
    """The destination, the source port and the destination port."""
    return packet[16:24]


def sequence(segment: bytes) -> bytes:
    return segment[24:28]


def flags(segment: bytes) -> int:
    return segment[33]


def reflect(segment: bytes, ports: bytes) -> bytes:
    """With its addresses swapped, which leaves the header's checksum right, and other ports."""
    return b"".join((segment[:12], segment[16:20], segment[12:16], ports, memoryview(segment)[24:]))


def reset(segment: bytes) -> bytes:
    if flags(segment) & ACK:
        numbers, bits = segment[28:32] + bytes(4), RST
    else:
        numbers = struct.pack("!II", 0, (int.from_bytes(sequence(segment)) + 1) % 2**32)
        bits = RST | ACK
    return _reply(segment, TCP, _ports_back(segment) + numbers + bytes([5 << 4, bits]) + bytes(6))


def udp_data(datagram: bytes) -> bytes:
    return datagram[HEADER_BYTES + 8 :]


def udp_reply(datagram: bytes, data: bytes) -> bytes:
    header = _ports_back(datagram) + struct.pack("!HH", 8 + len(data), 0)
    return _reply(datagram, UDP, header + data)


def unreachable(packet: bytes) -> bytes | None:
    """None for ICMP other than a ping, since errors about errors could go round for ever."""
    if packet[9] == ICMP and packet[HEADER_BYTES] != _ECHO_REQUEST:
        return None
    rest = bytes(4) + packet[: HEADER_BYTES + 8]
    return _reply(packet, ICMP, _PORT_UNREACHABLE + _checksum(_PORT_UNREACHABLE + rest) + rest)


def _ports_back(packet: bytes) -> bytes:
    return packet[22:24] + packet[20:22]


def _reply(packet: bytes, kind: int, body: bytes) -> bytes:
    start = struct.pack("!BBHIBB", 0x45, 0, HEADER_BYTES + len(body), 0, 64, kind)
    addresses = packet[16:20] + packet[12:16]
    return start + _checksum(start + addresses) + addresses + body


def _checksum(data: bytes) -> bytes:
    """For an even length. Adding 16-bit words with carry is taking the remainder by 65535."""
    return (-int.from_bytes(data) % 0xFFFF).to_bytes(2)
