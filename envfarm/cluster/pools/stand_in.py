"""What the controller holds in the policy's place. Each kind has the protocols of its policy."""

import logging
from typing import cast

from envfarm.cluster.depot import Depot
from envfarm.cluster.pools.board import Board
from envfarm.cluster.pools.client import HostPolicy
from envfarm.cluster.pools.crew import Crew
from envfarm.cluster.pools.keeper import Keeper
from envfarm.cluster.pools.recipe import Recipes, seats_of
from envfarm.cluster.runner import ClusterRunner
from envfarm.cluster.session import Session
from envfarm.config import RunConfig
from envfarm.errors import PolicyError
from envfarm.policy.learning import EngineScorer, Trainer
from envfarm.policy.protocol import Conversation, Feed, Policy, Prompt, TrainablePolicy
from envfarm.policy.scripted import NoopPolicy, ScriptPolicy
from envfarm.policy.service import ServicePolicy, Spending
from envfarm.task import Task

_log = logging.getLogger(__name__)

_RENEWALS_A_LEASE = 4


class Pools:
    """Opening and closing `stand_in` starts and stops them. `policy` itself is never opened."""

    def __init__(
        self,
        policy: Policy,
        config: RunConfig,
        session: Session,
        depot: Depot,
        runner: ClusterRunner,
    ) -> None:
        cluster = config.cluster
        assert cluster
        self.crew: Crew | None = None
        self.stand_in = policy
        if isinstance(policy, NoopPolicy):
            if cluster.pools:
                _log.warning("cluster.pools is not used: each host plays this policy's calls")
            # A script's file is on this machine alone.
            own = policy if type(policy) is ScriptPolicy else config.policy
            self.for_hosts = HostPolicy(own, config.sampling)
            return
        board, recipes = Board(), Recipes(policy, config, depot)
        kind, renew_seconds = recipes.kind, cluster.lease_seconds / _RENEWALS_A_LEASE
        keepers = [
            Keeper(seat, board, recipes, session, depot.address, runner)
            for seat in seats_of(config, kind)
        ]
        self.crew = Crew(keepers, board, runner, cluster.outage_seconds)
        self.for_hosts = HostPolicy(None, config.sampling, kind.answers_agents, renew_seconds)
        kinds = {_Service: kind.is_service, _Engines: kind.is_engine, _Sampler: kind.has_weights}
        self.stand_in = next(filter(kinds.get, kinds), _StandIn)(policy, self.crew)


class _StandIn:
    def __init__(self, policy: Policy, crew: Crew) -> None:
        self._policy, self._crew, self._board = policy, crew, crew.board

    def check(self, task: Task) -> None:
        self._policy.check(task)

    async def open(self) -> None:
        await self._crew.open()

    async def close(self) -> None:
        await self._crew.close()

    def converse(self, prompt: Prompt) -> Conversation:
        raise PolicyError("on a cluster, only hosts talk to the policy")

    async def responder(self) -> None:
        await self._crew.check_answers()


class _Service(_StandIn):
    def spending(self) -> Spending:
        return self._board.spent or Spending()

    def carry_over(self, earlier: Spending) -> None:
        service = cast(ServicePolicy, self._policy)
        service.carry_over(earlier)
        self._board.spent = service.spending()

    def check_access(self) -> None:
        """The pool does so, after each error."""


class _Sampler(_StandIn):
    @property
    def model(self) -> str:
        return cast(TrainablePolicy, self._policy).model

    def draw_on(self, trainer: Trainer) -> None:
        self._crew.trainer = trainer

    def feed(self) -> Feed:
        assert self._board.feed
        return self._board.feed

    async def load_weights(self, store: str, version: int) -> None:
        """The runner gives a group only to a pool whose weights are new enough for it."""
        await self._crew.announce(store, version)


class _Engines(_Sampler):
    def follow(self, trainer: EngineScorer, pool: str = "") -> None:
        self._board.scorer = trainer

    def metrics(self) -> dict[str, float]:
        """Of each pool's last update."""
        rows = [each.metrics for each in self._crew.keepers if each.version is not None]
        return {
            "engines": sum(row["engines"] for row in rows),
            "canary_gap": max((row["canary_gap"] for row in rows), default=0.0),
        }
