"""The `vllm:URL[,URL...]` and `sglang:URL[,URL...]` policies."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from envfarm.config import Sampling
from envfarm.config.engine import are_local
from envfarm.errors import InputError, PolicyDown, PolicyError
from envfarm.policy.learning import EngineScorer
from envfarm.policy.protocol import Conversation, Feed, Prompt
from envfarm.policy.responder import Completer
from envfarm.policy.servable import Follower
from envfarm.policy.threads import Thread
from envfarm.task import Task
from envfarm_trainer import preflight
from envfarm_trainer.conversation import TokenConversation
from envfarm_trainer.remote.board import Board
from envfarm_trainer.remote.canary import Canary
from envfarm_trainer.remote.dialect import Dialect
from envfarm_trainer.remote.faults import Fault
from envfarm_trainer.remote.link import Link, parse_urls
from envfarm_trainer.remote.member import Member
from envfarm_trainer.remote.mirror import Mirror
from envfarm_trainer.remote.pool import Pool
from envfarm_trainer.remote.sampler import RemoteSampler
from envfarm_trainer.remote.scorer import LateScorer
from envfarm_trainer.remote.sglang import Sglang
from envfarm_trainer.remote.vllm import Vllm
from envfarm_trainer.serving.following import StoreFollower
from envfarm_trainer.serving.responder import ModelResponder
from envfarm_trainer.serving.targets import EngineTarget
from envfarm_trainer.store import Store
from envfarm_trainer.thread import LAYER_SECONDS, WorkerThread
from envfarm_trainer.token_thread import TokenThread

if TYPE_CHECKING:
    from envfarm_trainer.remote.model import Model


class _RemotePolicy:
    _DIALECT: ClassVar[type[Dialect]]
    can_yield = True

    def __init__(self, argument: str, sampling: Sampling) -> None:
        preflight.require_train_extra()
        config = sampling.engine
        if sampling.temperature > (hottest := self._DIALECT.MAX_TEMPERATURE):
            raise InputError(f"sampling.temperature: this engine takes at most {hottest:g}")
        self._dialects = [self._DIALECT(Link(url, config)) for url in parse_urls(argument)]
        self._named = config.model and preflight.locate_model(config.model)
        self._sampling = sampling
        self._trainer: EngineScorer | None = None
        self._pool_name = ""
        self._late: LateScorer | None = None
        self._target: EngineTarget | None = None
        self._thread: WorkerThread | None = None
        self._sampler: RemoteSampler | None = None
        self._mirror: tuple[Mirror, WorkerThread] | None = None

    @cached_property
    def model(self) -> str:
        """Unless the config names it, this asks the engines, and blocks until one has answered."""
        if self._named:
            return self._named
        try:
            return preflight.locate_model(self._served)
        except InputError as error:
            advice = "set sampling.engine.model to its folder or hub name here"
            raise InputError(f"the engines' model is {error}; {advice}") from None

    def check(self, task: Task) -> None:
        """A model can attempt any task."""

    def follow(self, trainer: EngineScorer, pool: str = "") -> None:
        self._trainer, self._pool_name = trainer, pool

    async def open(self) -> None:
        sampling = self._sampling
        self._thread = WorkerThread("tokenizer")
        model = await self._thread.run(self._describe_model)
        board = Board(model=None if self._named else self._served)
        if self._trainer and self._pool_name:
            self._late = LateScorer(self._trainer, self.model, sampling)
        canary = Canary(model, sampling, self._late or self._trainer or self._target)
        members = [Member(dialect, board, canary) for dialect in self._dialects]
        pool = Pool(members, board, sampling.engine.outage_seconds)
        self._sampler = RemoteSampler(pool, model, self._thread, sampling)
        if self._trainer is None:
            await pool.advance(0)

    async def close(self) -> None:
        sampler, thread = self._sampler, self._thread
        self._sampler = self._thread = None
        if sampler:
            await sampler.pool.close()
        if thread:
            await thread.close(0)
        if self._mirror:
            (mirror, thread), self._mirror = self._mirror, None
            await thread.close(LAYER_SECONDS)
            await asyncio.to_thread(mirror.close)

    def converse(self, prompt: Prompt) -> Conversation:
        return TokenConversation(self._opened(), prompt)

    def thread(self, max_tokens: int) -> Thread:
        return TokenThread(self._opened(), max_tokens)

    def feed(self) -> Feed:
        return Feed(self._sampling.dtype, for_engines=True)

    async def load_weights(self, store: str, version: int) -> None:
        pool = self._opened().pool
        if self._trainer is None:
            raise PolicyError("engines take weights only from a trainer that can check them")
        if self._mirror is None:
            urls = [member.url for member in pool.members]
            mirror = Mirror(Store(store), self._sampling.engine, urls, self._pool_name)
            self._mirror = mirror, WorkerThread("mirror")
        mirror, thread = self._mirror
        # The engines go on sampling until the folder is whole.
        folder = await thread.run(mirror.fetch, version)
        if self._late:
            self._late.offer(version, folder, thread)
        await pool.advance(version, folder)

    async def responder(self) -> Completer:
        return await ModelResponder.open(self._opened())

    def follower(self) -> Follower:
        urls = [dialect.link.url for dialect in self._dialects]
        if not (self._sampling.engine.folder or are_local(urls)):
            raise InputError(
                "sampling.engine.folder: to follow a store, name a folder"
                " that this machine and every engine see at the same path"
            )
        self._target = EngineTarget(lambda: self._opened().pool, lambda: self.model, self._sampling)
        return StoreFollower(self._target)

    def metrics(self) -> dict[str, float]:
        serving = [member.loader for member in self._opened().pool.members if member.serves]
        gaps = [loader.reading.gap for loader in serving if loader.reading]
        return {"engines": len(serving), "canary_gap": max(gaps, default=0.0)}

    def _opened(self) -> RemoteSampler:
        if self._sampler is None:
            raise PolicyError("the policy is not open")
        return self._sampler

    def _describe_model(self) -> "Model":
        from envfarm_trainer.remote.model import describe  # Seconds of work, so not on the loop.

        with_routes = bool(self._trainer and self._trainer.replays_routes)
        return describe(self.model, self._sampling, with_routes)

    @cached_property
    def _served(self) -> str:
        # A trainer is told its model before the policy is open, by code that cannot await.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, self._ask_for_the_model()).result()

    async def _ask_for_the_model(self) -> str:
        async def ask(url: str) -> str:
            link = Link(url, self._sampling.engine)
            try:
                return (await self._DIALECT(link).facts()).model
            finally:
                await link.close()

        faults: list[Fault] = []
        for answer in asyncio.as_completed([ask(each.link.url) for each in self._dialects]):
            try:
                return await answer
            except Fault as fault:
                faults.append(fault)
        raise PolicyDown(f"no engine is up: {faults[0]}")


class VllmPolicy(_RemotePolicy):
    _DIALECT = Vllm


class SglangPolicy(_RemotePolicy):
    _DIALECT = Sglang
