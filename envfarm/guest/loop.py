"""The agent's event loop. asyncio would add megabytes to every guest."""

import select
from collections.abc import Callable

READ = select.EPOLLIN
WRITE = select.EPOLLOUT


class Loop:
    def __init__(self) -> None:
        self._poller = select.epoll()
        self._callbacks: dict[int, dict[int, Callable[[], None]]] = {}

    def watch(self, descriptor: int, event: int, callback: Callable[[], None]) -> None:
        """Calls back whenever the descriptor is ready, has hung up or has failed."""
        if descriptor not in self._callbacks:
            self._poller.register(descriptor, event)
            self._callbacks[descriptor] = {event: callback}
        else:
            self._callbacks[descriptor][event] = callback
            self._poller.modify(descriptor, sum(self._callbacks[descriptor]))

    def unwatch(self, descriptor: int, events: int = READ | WRITE) -> None:
        """Must come before the descriptor is closed."""
        if (callbacks := self._callbacks.pop(descriptor, None)) is None:
            return
        if kept := {event: call for event, call in callbacks.items() if not event & events}:
            self._callbacks[descriptor] = kept
            self._poller.modify(descriptor, sum(kept))
        else:
            self._poller.unregister(descriptor)

    def run(self) -> None:
        while True:
            # One event at a time, since handling it may close or reuse the others' descriptors.
            [(descriptor, ready)] = self._poller.poll(maxevents=1)
            callbacks = self._callbacks[descriptor]
            event = next((event for event in callbacks if event & ready), next(iter(callbacks)))
            callbacks[event]()
