"""Tells a broken host from a broken task: a group that fails outright is tried on another host.

Meanwhile it keeps its place on the first, so a host that fails fast draws no more work for that.
"""

import asyncio
import random
from collections.abc import Callable
from contextlib import suppress

from envfarm.cluster.links import HostLink, HostLost, PoolLink, PoolLost
from envfarm.controller.group import GroupRequest
from envfarm.errors import FarmError, InputError, PolicyError
from envfarm.runs.packing import AnyGroup, rewards_of, unpacked

# Any one of them may be a fault that comes and goes.
STRIKES = 3
_GLANCE_SECONDS = 0.5

_Outcome = AnyGroup | FarmError | InputError | PolicyError


class Peers:
    """The hosts that can give a second opinion."""

    def __init__(self, any_starting: Callable[[], bool]) -> None:
        self.up: dict[str, CheckedHost] = {}
        self._any_starting = any_starting

    async def other_than(self, names: set[str]) -> "CheckedHost | None":
        while not (others := [host for host in self.up.values() if host.name not in names]):
            if not self._any_starting():
                return None
            await asyncio.sleep(_GLANCE_SECONDS)
        # One whose last group failed may be broken in the same way.
        return random.choice([host for host in others if not host.is_suspect] or others)


class CheckedHost:
    def __init__(self, host: HostLink, peers: Peers) -> None:
        self.name = host.name
        self.has_worked = self.is_suspect = False
        self.broken: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Done, with the last cause, once it has failed groups in a row that others could run."""
        self._host, self._peers = host, peers
        self._strikes = 0

    async def run_group(self, request: GroupRequest, pool: PoolLink | None) -> AnyGroup:
        outcome = await self._try(request, pool)
        if (cause := _failure(outcome)) and (second := await self._ask_another(request, pool)):
            outcome = second
            self._strikes += not _failure(second)
            if self._strikes >= STRIKES and not self.broken.done():
                self.broken.set_result(cause)
        if isinstance(outcome, AnyGroup):
            return outcome
        raise outcome

    async def _ask_another(self, request: GroupRequest, pool: PoolLink | None) -> _Outcome | None:
        asked, outcome = {self.name}, None
        while other := await self._peers.other_than(asked):
            asked.add(other.name)
            with suppress(HostLost):
                outcome = await other._try(request, pool)
                # The word of a host that has yet to run anything well settles nothing.
                if not _failure(outcome) or other.has_worked or len(asked) > STRIKES:
                    break
        return outcome

    async def _try(self, request: GroupRequest, pool: PoolLink | None) -> _Outcome:
        outcome: _Outcome
        try:
            outcome = await self._host.run_group(request, pool)
        except (HostLost, PoolLost):
            raise
        except (FarmError, InputError, PolicyError) as error:
            error.args = (f"host {self.name}: {error}",)
            outcome = error
        self.is_suspect = bool(_failure(outcome))
        if not self.is_suspect:
            self.has_worked, self._strikes = True, 0
        return outcome


def _failure(outcome: _Outcome) -> str | None:
    if not isinstance(outcome, AnyGroup):
        return str(outcome)
    if any(reward is not None for reward in rewards_of(outcome)):
        return None
    return next((str(episode.error) for episode in unpacked(outcome).episodes), None)
