"""An actor lives only while its controller asks after it.

Ray alone does not ensure that: the actors of a node that is cut off live on, with their children.
"""

import asyncio
import logging
import os
import threading
import time
from typing import Any

import ray

from envfarm.cluster.calls import ActorLost, call

_log = logging.getLogger(__name__)

# Its own thread, so that an actor which is busy loading a model keeps its lease.
RENEWALS = "lease"
RENEWALS_A_LEASE = 6
RELEASE_SECONDS = 10.0


class Leased:
    """A base for actors. `Session.spawn` begins the lease and renews it."""

    _lease_renewed = 0.0
    _lease_release: asyncio.Task[None] | None = None

    async def release(self) -> None:
        """Closes what the actor holds. It runs at most once, and then the process ends."""

    async def begin_lease(self, seconds: float) -> None:
        self._lease_renewed = time.monotonic()
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._exit_on_expiry, args=[loop, seconds], daemon=True).start()

    @ray.method(concurrency_group=RENEWALS)
    async def renew_lease(self) -> bool:
        """False once it is too late."""
        if self._lease_release is None:
            self._lease_renewed = time.monotonic()
        return self._lease_release is None

    async def end_lease(self) -> None:
        self._lease_release = self._lease_release or asyncio.create_task(self.release())
        await asyncio.shield(self._lease_release)

    def _exit_on_expiry(self, loop: asyncio.AbstractEventLoop, seconds: float) -> None:
        while (left := self._lease_renewed + seconds - time.monotonic()) > 0:
            time.sleep(left)
        _log.warning("no word from the controller for %g s", seconds)
        try:
            asyncio.run_coroutine_threadsafe(self.end_lease(), loop).result(RELEASE_SECONDS)
        finally:
            # Ray's own exit waits for a node that may be gone. The kernel ends tethered children.
            os._exit(1)


async def keep_lease(actor: Any, seconds: float) -> str:
    """Returns only when the actor is lost, and says how. It may take any time to start."""
    try:
        await call(actor.begin_lease.remote(seconds))
        pause = seconds / RENEWALS_A_LEASE
        while True:
            await asyncio.sleep(pause)
            async with asyncio.timeout(seconds - pause):
                if not await call(actor.renew_lease.remote()):
                    return "its lease ran out"
    except TimeoutError:
        return f"it has not answered for {seconds:g} s"
    except ActorLost as error:
        return str(error)
