"""Feeds bodies to `iter_events` a few bytes at a time, and notes when each event comes out."""

from itertools import zip_longest

from events import iter_events


def timed_events(body, size):
    """Each event, after the number of chunks that had been asked for. Every other one is empty."""
    asked = 0

    def chunks():
        nonlocal asked
        for start in range(0, len(body), size):
            for chunk in (body[start : start + size], b""):
                asked += 1
                yield chunk

    for event in iter_events(chunks()):
        yield [asked, event]


def read(*texts, size, cut=0):
    """Takes an event from each stream in turn. Each stream loses its last `cut` bytes."""
    streams = [timed_events(text.encode()[: -cut or None], size) for text in texts]
    return [event for turn in zip_longest(*streams) for event in turn if event]
