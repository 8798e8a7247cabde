"""Where each copy of the policy goes, and what it is made from there."""

import asyncio
import logging
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, cast

from envfarm.cluster.depot import Depot, Parcel
from envfarm.cluster.surroundings import Surroundings
from envfarm.config import RunConfig, Sampling
from envfarm.config.engine import are_local
from envfarm.errors import InputError
from envfarm.policy.hub import SMALL_FILES, model_folder
from envfarm.policy.loading import split_policy
from envfarm.policy.protocol import Policy, TrainablePolicy
from envfarm.policy.service import Spending
from envfarm.scratch import Scratch

_log = logging.getLogger(__name__)


class Kind(NamedTuple):
    has_weights: bool
    is_engine: bool
    is_service: bool
    answers_agents: bool

    @classmethod
    def of(cls, policy: Policy) -> "Kind":
        """By its class, as `isinstance` would read `model`, which may ask an engine."""
        marks = ("load_weights", "follow", "spending", "thread")
        return cls(*(hasattr(type(policy), mark) for mark in marks))


@dataclass(frozen=True)
class Seat:
    """The place of one copy. It outlives the actors that fill it."""

    name: str
    resources: dict[str, float] | None = None
    """None is the controller's node."""
    spec: str | None = None


@dataclass(frozen=True)
class Recipe:
    seat: str
    spec: str
    sampling: Sampling
    kind: Kind
    surroundings: Surroundings
    talk_seconds: float
    trains: bool = False
    replays_routes: bool = False
    spent: Spending | None = None
    model: tuple[str, Parcel] | None = None
    """Its name, and its files. They take the place of `hf:`'s argument, or of an engine's model."""


def seats_of(config: RunConfig, kind: Kind) -> list[Seat]:
    assert config.cluster
    if config.cluster.pools and kind.is_service:
        _log.warning("cluster.pools is not used: this policy has one client, for its rate limit")
    if kind.is_service or not config.cluster.pools:
        return [Seat("main")]
    seats = [
        Seat(pool.name if pool.count == 1 else f"{pool.name}~{n}", pool.resources, pool.policy)
        for pool in config.cluster.pools
        for n in range(1, pool.count + 1)
    ]
    if config.train and kind.is_engine:
        _refuse_shared_engines([seat.spec or config.policy or "" for seat in seats])
    return seats


def _refuse_shared_engines(specs: list[str]) -> None:
    """An engine on loopback is that of the pool's own node."""
    urls = Counter(
        url.strip().rstrip("/") for spec in specs for url in spec.partition(":")[2].split(",")
    )
    for url, pools in urls.items():
        if pools > 1 and "://" in url and not are_local([url]):
            raise InputError(
                f"cluster.pools: {pools} pools would load weights into the engine at {url};"
                " give each its own URLs in `policy`"
            )


class Recipes:
    def __init__(self, policy: Policy, config: RunConfig, depot: Depot) -> None:
        self.kind = Kind.of(policy)
        self._policy, self._config, self._depot = policy, config, depot
        self._parcel: Parcel | None = None
        self._sending = asyncio.Lock()

    async def for_seat(self, seat: Seat) -> Recipe:
        config, is_home = self._config, seat.resources is None
        assert config.cluster
        recipe = Recipe(
            seat=seat.name,
            # With no spec, the model is the one that mid-training made.
            spec=seat.spec or config.policy or f"hf:{self._model}",
            sampling=config.sampling,
            kind=self.kind,
            surroundings=Surroundings.whole()
            if is_home
            else Surroundings.only(config.sampling.engine.api_key_env),
            talk_seconds=2 * config.cluster.lease_seconds,
            trains=config.train is not None,
        )
        if is_home or not await asyncio.to_thread(self._needs_files, seat, recipe.spec):
            return recipe
        return replace(recipe, model=(self._model, await self._send_model()))

    @property
    def _model(self) -> str:
        return cast(TrainablePolicy, self._policy).model

    def _needs_files(self, seat: Seat, spec: str) -> bool:
        """A pool's own spec is read on its node, but names no tokenizer for engines."""
        if self.kind.is_engine:
            return bool(self._model)
        if seat.spec or not self.kind.has_weights:
            return False
        argument = split_policy(spec)[1]
        return self._model in (argument, str(Path(argument).expanduser().resolve()))

    async def _send_model(self) -> Parcel:
        async with self._sending:
            if self._parcel is None:
                self._parcel = await self._depot.send_folder(await asyncio.to_thread(self._files))
            return self._parcel

    def _files(self) -> Path:
        folder = model_folder(self._model, with_weights=not self.kind.is_engine)
        if not self.kind.is_engine:
            return folder
        self._scratch = Scratch()
        for pattern in SMALL_FILES:
            for file in folder.glob(pattern):
                shutil.copyfile(file, self._scratch.path / file.name)
        return self._scratch.path
