"""The guest's network while a stage has one. The host decides everything, and nothing here does."""

import os
from contextlib import suppress
from functools import partial

from envfarm.guest import dns, packets
from envfarm.guest.caller import Caller, Deferred, Immediate
from envfarm.guest.connections import Connections
from envfarm.guest.files import write_text
from envfarm.guest.loop import READ, Loop
from envfarm.guest.nat import Nat
from envfarm.guest.network_requests import Requests, Settle
from envfarm.guest.protocol import Reply
from envfarm.guest.streams import Streams
from envfarm.guest.tunnel import Tunnel, find_devices

_RESOLV_CONF = "/etc/resolv.conf"
# Any address would do, since every query that enters the tunnel is answered.
_RESOLVER_SETTINGS = "nameserver 198.18.0.1\noptions timeout:30\n"
_PACKETS_A_TURN = 16
_PACKETS_AT_THE_END = 4096


class Network:
    _tunnel: Tunnel
    _connections: Connections

    def __init__(self, loop: Loop, streams: Streams) -> None:
        self._loop = loop
        self._streams = streams
        self._devices = find_devices()
        self._is_up = False
        self._requests, self._stand_ins, self._nat = Requests(), dns.StandIns(), Nat()
        self.immediate: dict[str, Immediate] = {
            "network_up": self._up,
            "network_down": self._down,
            "hang_up": self._hang_up,
        }
        self.deferred: dict[str, Deferred] = {
            "network_request": self._requests.fetch,
            "network_answer": self._requests.answer,
        }

    def forget_callers(self) -> None:
        """A clone starts with no network. Its host gives it one if its own rules say so."""
        self._down()

    def _up(self) -> Reply:
        self._down()
        self._tunnel = Tunnel(self._devices)
        self._connections = Connections(
            self._loop, self._streams, self._tunnel, self._nat, self._ask_to_connect
        )
        self._loop.watch(self._tunnel.descriptor, READ, partial(self._route, _PACKETS_A_TURN))
        self._is_up = True
        _remove_resolver_settings()
        # A task that has filled its disk or deleted /etc can still be forked.
        with suppress(OSError):
            write_text(_RESOLV_CONF, _RESOLVER_SETTINGS)
        return {}, b""

    def _down(self) -> Reply:
        if self._is_up:
            self._is_up = False
            self._connections.close()
            self._route(_PACKETS_AT_THE_END)
            self._requests.refuse_all()
            self._loop.unwatch(self._tunnel.descriptor)
            self._tunnel.close()
            _remove_resolver_settings()
        return {}, b""

    def _hang_up(self, stream: int, reset: bool) -> Reply:
        self._connections.hang_up(stream, reset)
        return {}, b""

    def _route(self, most: int) -> None:
        try:
            for packet in self._tunnel.receive(most):
                kind = packets.protocol(packet)
                if kind == packets.TCP:
                    self._connections.on_segment(packet)
                elif kind == packets.UDP and packets.destination_port(packet) == dns.PORT:
                    self._on_query(packet)
                elif kind is not None:
                    self._tunnel.send(packets.unreachable(packet))
        except OSError:
            self._loop.unwatch(self._tunnel.descriptor)

    def _ask_to_connect(self, syn: bytes, settle: Settle) -> None:
        host = self._stand_ins.host_at(packets.destination(syn))
        self._requests.add(host, packets.destination_port(syn), settle)

    def _on_query(self, datagram: bytes) -> None:
        query = dns.parse_query(packets.udp_data(datagram))
        if query and query.wants_address:
            headers = datagram[: packets.HEADER_BYTES + 8]
            self._requests.add(query.name, None, partial(self._answer_query, headers, query))
        elif query:
            self._tunnel.send(packets.udp_reply(datagram, query.no_records()))

    def _answer_query(self, headers: bytes, query: dns.Query, caller: Caller, exists: bool) -> None:
        if exists:
            message = query.answer(self._stand_ins.address_of(query.name))
        else:
            message = query.no_such_name()
        self._tunnel.send(packets.udp_reply(headers, message))
        caller.answer({})


def _remove_resolver_settings() -> None:
    with suppress(OSError):
        os.unlink(_RESOLV_CONF)
