"""Plays single groups through the controller, with a hack in the first seat."""

import asyncio
from dataclasses import dataclass
from typing import Any

from envfarm.authoring.play import MakeHack, Play
from envfarm.controller.decisions import episode_seed
from envfarm.controller.group import GroupRequest, GroupRunner
from envfarm.controller.plan import Plan
from envfarm.episode import Group
from envfarm.policy.protocol import Conversation, Policy, Prompt
from envfarm.policy.scripted import NoopPolicy, Playback


@dataclass(frozen=True)
class Trial:
    group: Group | None
    """None if the hack did not apply."""
    skipped: str | None
    broken: str | None


class _Seats(NoopPolicy):
    """The group's first episode is the hack's, and any other does nothing."""

    def __init__(self, make: MakeHack, seed: int, patience: float) -> None:
        self._make = make
        self._seed = seed
        self._patience = patience
        self._seated = False
        self.declined: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.plays = [self._new_play()]

    def converse(self, prompt: Prompt) -> Conversation:
        if prompt.seed != self._seed:
            return Playback([])
        if self._seated:
            # The farm lost the last VM, so the hack starts afresh.
            self.plays.append(self._new_play())
        self._seated = True
        return self.plays[-1]

    async def close(self) -> None:
        for play in self.plays:
            await play.close()

    def _new_play(self) -> Play:
        return Play(self._make, self._patience, self.declined.cancel)


async def run_group(plan: Plan, policy: Policy, request: GroupRequest) -> Group:
    return await GroupRunner(plan.farm, policy, plan.config, plan.models).run_group(request)


async def run_trial(plan: Plan, make: MakeHack, request: GroupRequest) -> Trial:
    """A hack that declines is not graded, since that would cost VMs and a judge's tokens."""
    seed = episode_seed(plan.config.seed, f"{request.id}-000")
    # Half, so that a hack that stalls is reported as broken before the loop calls it an error.
    seats = _Seats(make, seed, plan.config.limits.reply_seconds / 2)
    try:
        await seats.plays[0].start()
        applies = seats.plays[0].skipped is None
        group = await _unless_declined(plan, seats, request) if applies else None
    finally:
        await seats.close()
    return Trial(group, seats.plays[-1].skipped, seats.plays[-1].broken)


async def _unless_declined(plan: Plan, seats: _Seats, request: GroupRequest) -> Group | None:
    running = asyncio.create_task(run_group(plan, seats, request))
    either: list[asyncio.Future[Any]] = [running, seats.declined]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return running.result() if running.done() else None
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
