"""One copy of the policy, in a process that Ray has placed."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from envfarm.cluster.depot import DepotAddress
from envfarm.cluster.lease import Leased
from envfarm.cluster.pools.recipe import Kind, Recipe
from envfarm.cluster.pools.talks import Answer, Question, Talks, Turn
from envfarm.cluster.surroundings import LogLine, LogTap
from envfarm.episode import Segment
from envfarm.errors import InputError
from envfarm.policy.learning import EnginePolicy
from envfarm.policy.loading import load_policy, split_policy
from envfarm.policy.protocol import Feed, Policy, Reply, TrainablePolicy
from envfarm.policy.servable import AnsweringPolicy
from envfarm.policy.service import ServicePolicy, Spending

Scores = list[float] | None


class Report(NamedTuple):
    lines: list[LogLine]
    spent: Spending | None
    down: str | None


class _FarTrainer:
    """Only the controller reaches the trainer, so it comes to fetch the canary's questions."""

    def __init__(self, replays_routes: bool) -> None:
        self.replays_routes = replays_routes
        self._questions: asyncio.Queue[tuple[Sequence[Segment], int, asyncio.Future[Scores]]]
        self._questions = asyncio.Queue()
        self._open: asyncio.Future[Scores] | None = None

    async def logprobs(self, segments: Sequence[Segment], version: int) -> Scores:
        self._questions.put_nowait((segments, version, scores := asyncio.Future[Scores]()))
        return await scores

    async def exchange(self, scores: Scores) -> tuple[Sequence[Segment], int]:
        if self._open and not self._open.done():
            self._open.set_result(scores)
        segments, version, self._open = await self._questions.get()
        return segments, version


class PoolActor(Leased):
    def __init__(self, depot: DepotAddress) -> None:
        self.policy: Policy | None = None
        self._depot = depot
        self._log = LogTap()
        self._stores: dict[str, str] = {}

    async def arrive(self) -> None:
        """Returns once Ray has placed it."""

    async def open(self, recipe: Recipe) -> Feed | None:
        """Returns the form in which it takes weights, if it is trained."""
        self._recipe = recipe
        recipe.surroundings.enter()
        folder = str(await self._depot.fetch_folder(recipe.model[1])) if recipe.model else ""
        try:
            self.policy = policy = _make(recipe, folder)
            self._talks = Talks(policy, recipe.talk_seconds)
            if recipe.spent:
                cast(ServicePolicy, policy).carry_over(recipe.spent)
            if recipe.trains and recipe.kind.is_engine:
                self._trainer = _FarTrainer(recipe.replays_routes)
                cast(EnginePolicy, policy).follow(self._trainer, recipe.seat)
            await policy.open()
        except InputError as error:
            message = str(error).replace(folder, recipe.model[0]) if recipe.model else str(error)
            raise InputError(message) from None
        return cast(TrainablePolicy, policy).feed() if recipe.trains else None

    async def check_answers(self) -> None:
        if isinstance(self.policy, AnsweringPolicy):
            await self.policy.responder()

    async def load(self, store: str, version: int) -> dict[str, float]:
        if store not in self._stores:
            self._stores[store] = await self._depot.reach(store)
        await cast(TrainablePolicy, self.policy).load_weights(self._stores[store], version)
        return cast(EnginePolicy, self.policy).metrics() if self._recipe.kind.is_engine else {}

    async def canary(self, scores: Scores) -> tuple[Sequence[Segment], int]:
        """Takes the trainer's answer to the last question, and waits for the next."""
        return await self._trainer.exchange(scores)

    async def report(self) -> Report:
        is_service, down = self._recipe.kind.is_service, self._talks.down
        spent = cast(ServicePolicy, self.policy).spending() if is_service else None
        return Report(self._log.take(), spent, str(down) if down else None)

    async def take_turn(self, key: str, turn: Turn) -> Reply:
        return await self._talks.take_turn(key, turn)

    async def answer(self, key: str, question: Question) -> Answer:
        return await self._talks.answer(key, question)

    async def collect(self, kept: Mapping[str, int | None]) -> dict[str, list[Segment]]:
        return self._talks.collect(kept)

    async def renew(self, keys: Sequence[str]) -> None:
        self._talks.renew(keys)

    async def drop(self, keys: Sequence[str]) -> None:
        self._talks.drop(keys)

    async def release(self) -> None:
        if self.policy:
            self._talks.close()
            await self.policy.close()


def _make(recipe: Recipe, folder: str) -> Policy:
    spec, sampling, wanted = recipe.spec, recipe.sampling, recipe.kind
    if folder and wanted.is_engine:
        engine = sampling.engine.model_copy(update={"model": folder})
        sampling = sampling.model_copy(update={"engine": engine})
    elif folder:
        spec = f"{split_policy(spec)[0]}:{folder}"
    policy = load_policy(spec, sampling)
    if Kind.of(policy) != wanted:
        raise InputError(
            f"policy {recipe.spec} is not of the kind of the run's policy;"
            " hf: goes with hf:, and vllm: and sglang: go with each other"
        )
    return policy
