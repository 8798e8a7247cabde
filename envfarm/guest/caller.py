"""The host's side of one request, for a handler that answers later."""

import errno
from collections.abc import Callable

from envfarm.guest.protocol import Header, Reply

Immediate = Callable[..., Reply]
"""Takes the request's arguments, and its payload as `data`."""
Deferred = Callable[..., None]
"""Takes a `Caller` first, and sees to it that it is answered once."""


class Caller:
    def __init__(self, call_id: int, send: Callable[["Caller", Header, bytes], None]) -> None:
        self.id = call_id
        self._send = send

    def answer(self, header: Header, payload: bytes = b"") -> None:
        self._send(self, header, payload)

    def fail(self, error: Exception) -> None:
        if isinstance(error, OSError):
            code, message = error.errno or errno.EIO, error.strerror or str(error)
        else:
            code, message = errno.EINVAL, str(error) or type(error).__name__
        self.answer({"errno": code, "message": message[:1000]})
