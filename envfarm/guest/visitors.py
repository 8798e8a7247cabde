"""Which of the host's clients each stream is for, so that all of them close when it leaves."""

import errno
import os

from envfarm.guest.streams import Streams

# Well under the agent's limit on descriptors, which commands need too.
_MOST_STREAMS = 256


class Visitors:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._owners: dict[int, int] = {}

    def add(self, visitor: int, descriptor: int) -> int:
        """Takes the descriptor over even if it fails, and returns its stream's number."""
        if len(self._owners) >= _MOST_STREAMS:
            self._owners = {s: v for s, v in self._owners.items() if self._streams.is_open(s)}
        if len(self._owners) >= _MOST_STREAMS:
            os.close(descriptor)
            raise OSError(errno.EMFILE, f"Over the limit of {_MOST_STREAMS} open files and sockets")
        self._owners[stream := self._streams.add(descriptor)] = visitor
        return stream

    def leave(self, visitor: int) -> None:
        for stream in [stream for stream, owner in self._owners.items() if owner == visitor]:
            del self._owners[stream]
            self._streams.close(stream)
