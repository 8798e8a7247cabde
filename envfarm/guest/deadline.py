"""Ends a file call that could take for ever, as the agent has only one thread."""

import errno
import signal
from collections.abc import Iterator
from contextlib import contextmanager

SECONDS = 20


class _TooSlow(Exception):
    """Not an `OSError`, which a search passes over."""


@contextmanager
def deadline(remedy: str) -> Iterator[None]:
    signal.signal(signal.SIGALRM, _interrupt)
    signal.alarm(SECONDS)
    try:
        yield
    except _TooSlow:
        raise OSError(errno.ETIME, f"The search took over {SECONDS} s; {remedy}") from None
    finally:
        signal.alarm(0)


def _interrupt(*_: object) -> None:
    raise _TooSlow
