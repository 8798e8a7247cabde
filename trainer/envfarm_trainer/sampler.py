"""Queues the turns of concurrent rollouts for the engine.

All queueing happens on the event loop. The thread only ever runs one forward pass or one short job,
so turns join and leave, and weights are swapped, between two tokens. While its run yields, the
thread stands still in its pass, and jobs wait behind that.
"""

import asyncio
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from envfarm import yielding
from envfarm.config import Sampling
from envfarm.errors import PolicyError
from envfarm_trainer.completion import Completion
from envfarm_trainer.preflight import first_line
from envfarm_trainer.thread import WorkerThread

if TYPE_CHECKING:
    from envfarm_trainer.engine import Engine

P = ParamSpec("P")
T = TypeVar("T")

# A forward pass costs about the same for one row as for many, so a short wait for company pays.
_GATHER_SECONDS = 0.03


class Sampler:
    embedded = True

    def __init__(self, engine: "Engine", thread: WorkerThread, sampling: Sampling) -> None:
        self.engine = engine
        self.sampling = sampling
        self.chat = engine.chat
        self.routed_layers = engine.routed_layers
        self.vocabulary = engine.vocabulary
        self._thread = thread
        self._waiting: dict[Completion, asyncio.Future[None]] = {}
        self._rollouts: set[Hashable] = set()
        self._released: list[Hashable] = []
        self._arrived = asyncio.Event()
        self._hold = yielding.hold()
        self._may_compute = threading.Event()
        self._may_compute.set()
        if self._hold.is_possible:
            engine.before_layer = self._wait_while_held
        self._serving = asyncio.create_task(self._serve())

    def context_tokens(self, at_most: int) -> int:
        return self.engine.context_tokens(at_most)

    def release(self, rollout: Hashable) -> None:
        if rollout in self._rollouts:
            self._rollouts.remove(rollout)
            self._released.append(rollout)

    async def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Runs something that uses the engine or its tokenizer, in their thread."""
        try:
            return await self._thread.run(function, *args, **kwargs)
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise PolicyError(f"the hf sampler failed: {cause}") from error

    async def complete(self, completion: Completion) -> None:
        if self._serving.done():
            raise PolicyError("the hf sampler is closed")
        finished = self._waiting[completion] = asyncio.get_running_loop().create_future()
        if completion.rollout is not None:
            self._rollouts.add(completion.rollout)
        self._arrived.set()
        try:
            await finished
        finally:
            self._waiting.pop(completion, None)

    async def first_in_line_advances(self) -> None:
        """Returns once the oldest turn, if there is one, has another token or has left."""
        if turn := next(iter(self._waiting), None):
            so_far = len(turn.token_ids)
            while turn in self._waiting and len(turn.token_ids) == so_far:
                await asyncio.sleep(_GATHER_SECONDS)

    async def close(self) -> None:
        self._serving.cancel()
        self.engine.shut_down()
        await asyncio.wait([self._serving])
        self._settle(list(self._waiting), PolicyError("the hf sampler is closed"))

    async def _serve(self) -> None:
        with self._hold.telling(self._on_hold):
            while True:
                await self._gather()
                await self._hold.lifted()
                while batch := list(islice(self._waiting, self.sampling.batch_size)):
                    await self._step(batch)
                    await self._hold.lifted()

    async def _step(self, batch: list[Completion]) -> None:
        released, self._released = self._released, []
        try:
            await self.call(self.engine.step, batch, released)
        except PolicyError as error:
            self._settle(batch, error)
        self._report(batch)
        self._settle([completion for completion in batch if completion.done])

    def _on_hold(self, is_held: bool) -> None:
        if is_held:
            self._may_compute.clear()
        else:
            self._may_compute.set()

    def _wait_while_held(self) -> None:
        self._may_compute.wait()

    def _report(self, batch: list[Completion]) -> None:
        for completion in batch:
            if completion.on_tokens and completion.token_ids and completion in self._waiting:
                try:
                    completion.on_tokens()
                except Exception as error:  # It must not end the loop that all turns wait on.
                    self._settle([completion], error)

    async def _gather(self) -> None:
        """Waits for a turn, and then briefly for the other rollouts that are under way."""
        await self._until(lambda: bool(self._waiting))
        if any(completion.urgent for completion in self._waiting):
            return
        company = min(len(self._rollouts), self.sampling.batch_size)
        with suppress(TimeoutError):
            async with asyncio.timeout(_GATHER_SECONDS):
                await self._until(lambda: len(self._waiting) >= company)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._arrived.clear()
            await self._arrived.wait()

    def _settle(self, completions: list[Completion], error: Exception | None = None) -> None:
        for completion in completions:
            finished = self._waiting.pop(completion, None)
            if finished is None or finished.cancelled():
                continue
            if error:
                finished.set_exception(error)
            else:
                finished.set_result(None)
