"""Pipes, terminals and sockets that the host reads and writes, by number.

The guest sends nothing unasked. A read is answered when there are bytes, and a write when they are
all taken, so neither side ever buffers more than one call's worth.
"""

import errno
import itertools
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from envfarm.guest.caller import Caller
from envfarm.guest.loop import READ, WRITE, Loop
from envfarm.guest.protocol import STREAM_CHUNK_BYTES, Reply

# As much as a pipe can be made to hold, by default.
_MOST_LEFT_BYTES = 1 << 20


class Streams:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._serial = itertools.count(1)
        self._descriptors: dict[int, int] = {}
        self._waiting: dict[tuple[int, int], Caller] = {}

    def add(self, descriptor: int) -> int:
        """Takes the descriptor over, and returns its stream's number."""
        os.set_blocking(descriptor, False)
        self._descriptors[stream := next(self._serial)] = descriptor
        return stream

    def is_open(self, stream: int) -> bool:
        return stream in self._descriptors

    def descriptor(self, stream: int) -> int:
        if stream not in self._descriptors:
            raise OSError(errno.EBADF, "The stream is closed")
        return self._descriptors[stream]

    def when_ready(
        self, caller: Caller, stream: int, event: int, attempt: Callable[[int], Reply]
    ) -> None:
        """Tries `attempt` on the descriptor until it no longer raises `BlockingIOError`."""
        descriptor = self.descriptor(stream)
        if (stream, event) in self._waiting:
            raise OSError(errno.EBUSY, "Another call is waiting on the stream")

        def retry() -> None:
            try:
                reply = attempt(descriptor)
            except BlockingIOError:
                self._waiting[stream, event] = caller
                self._loop.watch(descriptor, event, retry)
                return
            except OSError as error:
                caller.fail(error)
            else:
                caller.answer(*reply)
            if self._waiting.pop((stream, event), None):
                self._loop.unwatch(descriptor, event)

        retry()

    def receive(self, caller: Caller, stream: int) -> None:
        self.when_ready(caller, stream, READ, lambda descriptor: ({}, _read(descriptor)))

    def send(self, caller: Caller, stream: int, data: bytes) -> None:
        rest = memoryview(data)

        def write(descriptor: int) -> Reply:
            nonlocal rest
            while rest:
                rest = rest[os.write(descriptor, rest) :]
            return {}, b""

        self.when_ready(caller, stream, WRITE, write)

    def shut_down(self, stream: int) -> Reply:
        """Ends what the host sends on a socket. It can still read."""
        with socket.socket(fileno=os.dup(self.descriptor(stream))) as connection:
            connection.shutdown(socket.SHUT_WR)
        return {}, b""

    def close(self, stream: int) -> Reply:
        if (descriptor := self._descriptors.pop(stream, None)) is not None:
            self._loop.unwatch(descriptor)
            with suppress(OSError):
                os.close(descriptor)
        for event in (READ, WRITE):
            if caller := self._waiting.pop((stream, event), None):
                caller.fail(OSError(errno.EBADF, "The stream is closed"))
        return {}, b""

    def finish(self, stream: int) -> bytes:
        """Closes the stream, and returns what was waiting in it. A writer may still be there."""
        rest = bytearray()
        with suppress(OSError):
            while len(rest) < _MOST_LEFT_BYTES and (data := _read(self.descriptor(stream))):
                rest += data
        self.close(stream)
        return bytes(rest)

    def forget_callers(self) -> None:
        for stream in list(self._descriptors):
            self.close(stream)


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, STREAM_CHUNK_BYTES)
    except OSError as error:
        # This is how a terminal says that its last process has gone.
        if error.errno == errno.EIO:
            return b""
        raise
