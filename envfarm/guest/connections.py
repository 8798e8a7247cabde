"""Makes each outgoing TCP connection a stream for the host.

Its SYN is held until the host has connected, so a program that is refused never sees it open.
"""

import errno
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from envfarm.guest import packets
from envfarm.guest.caller import Caller
from envfarm.guest.loop import READ, Loop
from envfarm.guest.nat import Nat, Pair, translate
from envfarm.guest.network_requests import Settle
from envfarm.guest.streams import Streams
from envfarm.guest.tunnel import ADDRESS, Tunnel

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Connections:
    """`ask` takes a SYN to the host."""

    def __init__(
        self,
        loop: Loop,
        streams: Streams,
        tunnel: Tunnel,
        nat: Nat,
        ask: Callable[[bytes, Settle], None],
    ) -> None:
        self._loop, self._streams, self._tunnel, self._nat = loop, streams, tunnel, nat
        self._ask = ask
        self._held: dict[bytes, bytes] = {}
        self._opening: dict[Pair, Caller] = {}
        self._open: dict[int, Pair] = {}
        self._listener = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._listener.bind((ADDRESS, 0))
        self._listener.listen(1024)
        self._port: int = self._listener.getsockname()[1]
        loop.watch(self._listener.fileno(), READ, self._accept)

    def on_segment(self, segment: bytes) -> None:
        flags, pair = packets.flags(segment), self._nat.find(packets.flow(segment))
        is_syn = flags & (packets.SYN | packets.ACK) == packets.SYN
        if is_syn and not (pair and pair.sequence == packets.sequence(segment)):
            self._hold(segment)
        elif pair:
            self._tunnel.send(translate(segment, pair))
            if flags & packets.RST and pair in self._opening:
                self._abandon(pair)
        elif not flags & packets.RST:
            self._tunnel.send(packets.reset(segment))

    def hang_up(self, stream: int, reset: bool) -> None:
        self._nat.retire(self._open.pop(stream))
        if reset:
            connection = socket.socket(fileno=self._streams.descriptor(stream))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            connection.detach()
        self._streams.close(stream)

    def close(self) -> None:
        """Leaves a reset for each connection in the tunnel."""
        self._loop.unwatch(self._listener.fileno())
        self._listener.close()
        for pair in list(self._opening):
            self._abandon(pair)
        for stream in list(self._open):
            self.hang_up(stream, reset=True)

    def _hold(self, syn: bytes) -> None:
        is_repeat = (flow := packets.flow(syn)) in self._held
        self._held[flow] = syn
        if not is_repeat:
            self._ask(syn, partial(self._release, flow))

    def _release(self, flow: bytes, caller: Caller, granted: bool) -> None:
        syn = self._held.pop(flow)
        if granted:
            self._opening[pair := self._nat.add(syn, self._port)] = caller
            self._tunnel.send(translate(syn, pair))
        else:
            self._tunnel.send(packets.reset(syn))
            caller.answer({})

    def _accept(self) -> None:
        with suppress(OSError):
            connection, (address, port) = self._listener.accept()
            with connection:
                flow = socket.inet_aton(address) + struct.pack("!HH", self._port, port)
                if (pair := self._nat.find(flow)) and pair in self._opening:
                    self._open[stream := self._streams.add(connection.detach())] = pair
                    self._opening.pop(pair).answer({"stream": stream})

    def _abandon(self, pair: Pair) -> None:
        self._nat.retire(pair)
        self._opening.pop(pair).fail(OSError(errno.ECONNABORTED, "The program gave up"))
