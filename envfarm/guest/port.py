"""The agent's end of the byte stream to its host."""

import os
import socket
from contextlib import suppress

from envfarm.guest import protocol


class Port:
    """A stream that a snapshot leaves connected: virtio-serial, or a socket."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def receive(self, size: int) -> bytes:
        received = bytearray()
        while len(received) < size:
            if not (data := os.read(self.descriptor, min(size - len(received), 1 << 16))):
                self.on_end()
            received += data
        return bytes(received)

    def send(self, frame: bytes) -> None:
        rest = memoryview(frame)
        while rest:
            rest = rest[os.write(self.descriptor, rest) :]

    def on_end(self) -> None:
        """virtio-serial reads as ended until the host's side is up."""

    def outlast_snapshot(self) -> None:
        """Returns once the stream is good for the next request."""


class VsockPort(Port):
    """A snapshot resets every vsock connection, in the clones and in their parent."""

    def __init__(self) -> None:
        self._listener = socket.socket(socket.AF_VSOCK)
        self._listener.bind((socket.VMADDR_CID_ANY, protocol.VSOCK_PORT))
        self._listener.listen()
        self._accept()

    def on_end(self) -> None:
        raise ConnectionResetError

    def outlast_snapshot(self) -> None:
        # The reset also hits connections made before it is delivered, so wait for it first.
        with suppress(OSError):
            os.read(self.descriptor, 1)
        os.close(self.descriptor)
        self._accept()

    def _accept(self) -> None:
        while True:
            with suppress(OSError), self._listener.accept()[0] as connection:
                if connection.recv(1) != protocol.HELLO:
                    continue
                connection.sendall(protocol.HELLO)
                # The host may have given up on this one. Only a request says that it has not.
                if connection.recv(1, socket.MSG_PEEK):
                    self.descriptor = connection.detach()
                    return
