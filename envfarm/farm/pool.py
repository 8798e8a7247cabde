"""The warm pool: parked clones that are ready to hand out. They are the first to give up memory."""

import asyncio
import contextvars
import logging
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable

from envfarm.cache import Entry
from envfarm.errors import FarmError
from envfarm.farm.admission import MemoryBudget
from envfarm.farm.snapshot import Saved
from envfarm.farm.vm import VM

_log = logging.getLogger(__name__)

_MOST_SNAPSHOTS = 4


class WarmPool:
    """Keeps `size` spares of each of the cached snapshots that were restored last."""

    def __init__(
        self, size: int, budget: MemoryBudget, clone: Callable[[Saved], Awaitable[VM]]
    ) -> None:
        self._size = size
        self._budget = budget
        self._clone = clone
        self._spares: OrderedDict[Saved, deque[VM]] = OrderedDict()
        self._filling: asyncio.Task[None] | None = None

    def take(self, saved: Saved) -> VM | None:
        if not self._size or not isinstance(saved.folder, Entry):
            return None
        self._spares.setdefault(saved, deque())
        self._spares.move_to_end(saved)
        self._prune()
        return self._spares[saved].popleft() if self._spares[saved] else None

    def refill(self) -> None:
        if self._spares and (self._filling is None or self._filling.done()):
            # In a context of its own, since it works for no caller.
            self._filling = asyncio.create_task(self._fill(), context=contextvars.Context())

    async def close(self) -> None:
        self._size = 0
        self._spares.clear()
        if self._filling:
            self._filling.cancel()
            await asyncio.wait([self._filling])

    def _prune(self) -> None:
        while len(self._spares) > _MOST_SNAPSHOTS:
            for vm in self._spares.popitem(last=False)[1]:
                vm.link.residence.evict()
        for spares in self._spares.values():
            while spares and not spares[0].link.residence.line.is_connected:
                spares.popleft().link.residence.evict()

    async def _fill(self) -> None:
        while saved := next((s for s in reversed(self._spares) if self._wants_spare(s)), None):
            try:
                vm = await self._clone(saved)
            except FarmError as error:
                _log.debug("cannot fill the warm pool: %s", error)
                return
            vm.link.residence.is_spare = True
            if saved in self._spares:
                self._spares[saved].append(vm)
            else:
                vm.link.residence.evict()

    def _wants_spare(self, saved: Saved) -> bool:
        return len(self._spares[saved]) < self._size and self._budget.has_room(saved.forecast.mib)
