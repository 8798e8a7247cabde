"""Reads a stream of server events."""

from collections.abc import Iterable, Iterator


def _lines(chunks: Iterable[bytes]) -> Iterator[str]:
    for chunk in chunks:
        yield from chunk.decode().splitlines()


def iter_events(chunks: Iterable[bytes]) -> Iterator[str]:
    data: list[str] = []
    for line in _lines(chunks):
        if line.startswith("data:"):
            data.append(line.removeprefix("data:").removeprefix(" "))
        elif not line and data:
            yield "\n".join(data)
            data = []


def parse_text(chunks: list[str]) -> list[str]:
    """All the events of a recorded stream."""
    return list(iter_events(chunk.encode() for chunk in chunks))
