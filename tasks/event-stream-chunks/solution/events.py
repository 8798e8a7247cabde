"""Reads a stream of server events."""

from collections.abc import Iterable, Iterator


def _lines(chunks: Iterable[bytes]) -> Iterator[str]:
    unfinished = b""
    for chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        for line in lines:
            yield line.removesuffix(b"\r").decode()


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
