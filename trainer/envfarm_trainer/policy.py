"""The `hf:NAME_OR_DIR` policy: a transformers model, sampled in this process."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from envfarm.config import Sampling
from envfarm.errors import PolicyError
from envfarm.policy.protocol import Conversation, Feed, Prompt
from envfarm.policy.responder import Completer
from envfarm.policy.servable import Follower
from envfarm.policy.threads import Thread
from envfarm.task import Task
from envfarm_trainer import preflight
from envfarm_trainer.conversation import TokenConversation
from envfarm_trainer.sampler import Sampler
from envfarm_trainer.serving.following import StoreFollower
from envfarm_trainer.serving.responder import ModelResponder
from envfarm_trainer.serving.targets import SamplerTarget
from envfarm_trainer.store import Store
from envfarm_trainer.thread import LAYER_SECONDS, WorkerThread
from envfarm_trainer.token_thread import TokenThread

if TYPE_CHECKING:
    from envfarm_trainer.engine import Engine
    from envfarm_trainer.weights import Staged, Weights


class HfPolicy:
    can_yield = True

    def __init__(self, argument: str, sampling: Sampling) -> None:
        preflight.require_train_extra()
        self._model = preflight.locate_model(argument)
        self._sampling = sampling
        self._thread: WorkerThread | None = None
        self._sampler: Sampler | None = None
        self._stager: WorkerThread | None = None
        self._store: Store | None = None
        self._loading = asyncio.Lock()

    @property
    def model(self) -> str:
        return self._model

    def check(self, task: Task) -> None:
        """A model can attempt any task."""

    async def open(self) -> None:
        self._thread = WorkerThread("sampler")
        engine = await self._thread.run(self._load_engine)
        self._sampler = Sampler(engine, self._thread, self._sampling)
        self._stager = WorkerThread("weights")

    async def close(self) -> None:
        sampler, threads = self._sampler, (self._thread, self._stager)
        self._sampler = self._thread = self._stager = None
        if sampler:
            await sampler.close()
        for thread in filter(None, threads):
            await thread.close(LAYER_SECONDS if sampler else 0)

    def converse(self, prompt: Prompt) -> Conversation:
        return TokenConversation(self._opened(), prompt)

    def thread(self, max_tokens: int) -> Thread:
        return TokenThread(self._opened(), max_tokens)

    def feed(self) -> Feed:
        return Feed(self._opened().engine.dtype)

    async def load_weights(self, store: str, version: int) -> None:
        """Sampling goes on until the new weights are ready, and for good if they are refused."""
        if self._store is None or self._store.url != store:
            self._store = Store(store)
        source = self._store
        await self.swap(lambda weights: weights.stage(source, version))

    async def responder(self) -> Completer:
        return await ModelResponder.open(self._opened())

    def follower(self) -> Follower:
        return StoreFollower(SamplerTarget(self, self._opened))

    async def swap(self, stage: Callable[["Weights"], "Staged"]) -> None:
        async with self._loading:
            sampler, stager = self._opened(), self._stager
            assert stager
            staged = await stager.run(stage, sampler.engine.weights)
            await sampler.call(sampler.engine.swap, staged)
            await stager.run(staged.tensors.clear)

    def _opened(self) -> Sampler:
        if self._sampler is None:
            raise PolicyError("the hf policy is not open")
        return self._sampler

    def _load_engine(self) -> "Engine":
        from envfarm_trainer.engine import Engine  # Seconds of work, so not on the event loop.

        return Engine(self._model, self._sampling)
