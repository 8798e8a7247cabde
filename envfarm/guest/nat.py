"""Turns a connection to anywhere into one to the agent, so that the kernel does TCP at both ends.

A packet from port P to port Q of some address comes back from that address, from an alias port
and to the agent's. The agent's replies come back from Q to P.
"""

import itertools
from collections import deque
from typing import NamedTuple

from envfarm.guest import packets

MOST_RETIRED = 1024


class Pair(NamedTuple):
    """Both flows of one connection, and the number of its SYN."""

    program: bytes
    agent: bytes
    sequence: bytes


class Nat:
    def __init__(self) -> None:
        self._serial = itertools.count()
        self._pairs: dict[bytes, Pair] = {}
        self._retired: deque[Pair] = deque()

    def add(self, syn: bytes, agent_port: int) -> Pair:
        start = packets.destination(syn) + agent_port.to_bytes(2)
        flows = (start + (1 + number % 65535).to_bytes(2) for number in self._serial)
        unused = next(flow for flow in flows if flow not in self._pairs)
        pair = Pair(packets.flow(syn), unused, packets.sequence(syn))
        self._pairs[pair.program] = self._pairs[pair.agent] = pair
        return pair

    def find(self, flow: bytes) -> Pair | None:
        return self._pairs.get(flow)

    def retire(self, pair: Pair) -> None:
        """It is kept for a while, since a closed socket still has its last packets to send."""
        self._retired.append(pair)
        if len(self._retired) > MOST_RETIRED:
            oldest = self._retired.popleft()
            for flow in (oldest.program, oldest.agent):
                if self._pairs.get(flow) is oldest:
                    del self._pairs[flow]


def translate(segment: bytes, pair: Pair) -> bytes:
    other = pair.agent if packets.flow(segment) == pair.program else pair.program
    return packets.reflect(segment, other[6:8] + other[4:6])
