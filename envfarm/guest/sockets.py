"""TCP connections and listeners inside the guest, for port forwarding.

Addresses are numeric. Looking a name up would block, and would load the task's libraries.
"""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from envfarm.guest.caller import Caller, Deferred, Immediate
from envfarm.guest.loop import READ, WRITE
from envfarm.guest.protocol import Reply
from envfarm.guest.streams import Streams
from envfarm.guest.visitors import Visitors


class Sockets:
    def __init__(self, streams: Streams, visitors: Visitors) -> None:
        self._streams = streams
        self._visitors = visitors
        self.immediate: dict[str, Immediate] = {"tcp_open": self._open, "tcp_listen": self._listen}
        self.deferred: dict[str, Deferred] = {
            "tcp_connect": self._connect,
            "tcp_accept": self._accept,
        }

    def _open(self, visitor: int, address: str) -> Reply:
        with _socket_for(address) as connection:
            return {"stream": self._visitors.add(visitor, connection.detach())}, b""

    def _connect(self, caller: Caller, stream: int, address: str, port: int) -> None:
        def connect(descriptor: int) -> Reply:
            # Asked again, Linux says how the first attempt went.
            with _borrowed(descriptor) as connection:
                connection.connect((address, port))
            return {}, b""

        self._streams.when_ready(caller, stream, WRITE, connect)

    def _listen(self, visitor: int, address: str, port: int) -> Reply:
        with _socket_for(address) as listener:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((address, port))
            listener.listen()
            port = listener.getsockname()[1]
            return {"stream": self._visitors.add(visitor, listener.detach()), "port": port}, b""

    def _accept(self, caller: Caller, visitor: int, stream: int) -> None:
        def accept(descriptor: int) -> Reply:
            with _borrowed(descriptor) as listener:
                connection, (address, port, *_) = listener.accept()
            accepted = self._visitors.add(visitor, connection.detach())
            return {"stream": accepted, "address": address, "port": port}, b""

        self._streams.when_ready(caller, stream, READ, accept)


def _socket_for(address: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    socket.inet_pton(family, address)
    made = socket.socket(family)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return made


@contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    borrowed = socket.socket(fileno=descriptor)
    try:
        yield borrowed
    finally:
        borrowed.detach()
