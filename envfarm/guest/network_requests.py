"""The lookups and connections that wait for the host's word. The host fetches them one by one."""

import errno
import itertools
from collections import deque
from collections.abc import Callable

from envfarm.guest.caller import Caller
from envfarm.guest.protocol import Header

Settle = Callable[[Caller, bool], None]
"""Takes the host's call, which it must answer, and whether the request is granted."""

_MOST_WAITING = 512
_NOBODY = Caller(0, lambda caller, header, payload: None)


class Requests:
    def __init__(self) -> None:
        self._serial = itertools.count(1)
        self._unsent: deque[Header] = deque()
        self._waiting: dict[int, Settle] = {}
        self._fetcher: Caller | None = None

    def add(self, host: str, port: int | None, settle: Settle) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            settle(_NOBODY, False)
            return
        self._waiting[number := next(self._serial)] = settle
        self._unsent.append({"number": number, "host": host, "port": port})
        self._hand_over()

    def fetch(self, caller: Caller) -> None:
        self._fetcher = caller
        self._hand_over()

    def answer(self, caller: Caller, number: int, granted: bool) -> None:
        self._waiting.pop(number)(caller, granted)

    def refuse_all(self) -> None:
        self._unsent.clear()
        while self._waiting:
            self._waiting.popitem()[1](_NOBODY, False)
        if fetcher := self._fetcher:
            self._fetcher = None
            fetcher.fail(OSError(errno.ENETDOWN, "The network is down"))

    def _hand_over(self) -> None:
        if self._unsent and (fetcher := self._fetcher):
            self._fetcher = None
            fetcher.answer(self._unsent.popleft())
