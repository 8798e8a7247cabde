"""A command's input and output, where they are too large for one frame."""

import os

from envfarm.guest.files import write_all
from envfarm.guest.protocol import PARCEL_CHUNK_BYTES, Reply


class Parcels:
    """The host names a parcel for each such command, and discards it if it stops listening."""

    def __init__(self) -> None:
        self._inputs: dict[int, int] = {}
        self._outputs: dict[int, bytearray] = {}

    def stage(self, parcel: int, offset: int, data: bytes) -> Reply:
        if parcel not in self._inputs:
            self._inputs[parcel] = os.memfd_create("stdin")
        write_all(self._inputs[parcel], data, offset)
        return {}, b""

    def open(self, parcel: int | None) -> int:
        """The command's input, which the caller must close."""
        if parcel is not None:
            self._outputs[parcel] = bytearray()
            if parcel in self._inputs:
                return self._inputs.pop(parcel)
        return os.memfd_create("stdin")

    def pack(self, parcel: int | None, output: bytearray) -> bytes:
        """The part that goes with the reply."""
        if parcel is None:
            return bytes(output)
        if parcel not in self._outputs:
            return b""
        self._outputs[parcel] = output
        return self.collect(parcel)[1]

    def collect(self, parcel: int) -> Reply:
        rest = self._outputs[parcel]
        chunk = bytes(rest[:PARCEL_CHUNK_BYTES])
        del rest[:PARCEL_CHUNK_BYTES]
        if not rest:
            del self._outputs[parcel]
        return {}, chunk

    def discard(self, parcel: int) -> Reply:
        self._outputs.pop(parcel, None)
        if parcel in self._inputs:
            os.close(self._inputs.pop(parcel))
        return {}, b""

    def forget_callers(self) -> None:
        for parcel in [*self._inputs, *self._outputs]:
            self.discard(parcel)
