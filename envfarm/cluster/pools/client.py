"""A host's end of the policy."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from envfarm.cluster.links import PoolLink
from envfarm.cluster.pools.visits import AgentVisit, Lent, Line, PoolHandle, PoolVisit
from envfarm.config import Sampling
from envfarm.controller.concurrency import task_group
from envfarm.policy.loading import load_policy
from envfarm.policy.protocol import Conversation, Policy, Prompt


@dataclass
class HostPolicy:
    """It is picklable until it is open, and holds no secret."""

    own: Policy | str | None
    """The policy, or its spec, if each host runs it for itself."""
    sampling: Sampling
    answers_agents: bool = False
    renew_seconds: float = 15.0

    async def open(self) -> None:
        if isinstance(self.own, str):
            self.own = load_policy(self.own, self.sampling)
        if self.own:
            await self.own.open()

    async def close(self) -> None:
        if self.own and not isinstance(self.own, str):
            await self.own.close()

    @asynccontextmanager
    async def using(self, pool: PoolLink | None) -> AsyncIterator[Policy]:
        """For one group. If the pool is lost, the block is cancelled and `PoolLost` is raised.

        So no rollout sees that failure, and none is blamed for it.
        """
        if pool is None:
            assert self.own and not isinstance(self.own, str)
            yield self.own
            return
        assert isinstance(pool, PoolHandle)
        line = Line(pool)
        async with task_group() as beside:
            watches = [beside.create_task(line.watch()), beside.create_task(self._renew(line))]
            yield _Stay(line, AgentVisit if self.answers_agents else PoolVisit)
            for watch in watches:
                watch.cancel()

    async def _renew(self, line: Line) -> None:
        while True:
            await asyncio.sleep(self.renew_seconds)
            if line.keys:
                await line.ask("renew", list(line.keys))


class _Stay(Lent):
    def __init__(self, line: Line, kind: type[PoolVisit]) -> None:
        self._line, self._kind = line, kind

    def visit(self) -> PoolVisit:
        return self._kind(self._line, secrets.token_hex(8))

    def converse(self, prompt: Prompt) -> Conversation:
        return self.visit().converse(prompt)
