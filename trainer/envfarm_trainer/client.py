"""The entry points of training. Each runs its work in a process of its own."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from envfarm.config import Midtrain
from envfarm.episode import Group, Segment
from envfarm.errors import InputError, TrainerError
from envfarm.policy.learning import Corpus, Feed, TrainerSetup
from envfarm.policy.seats import Seat
from envfarm.runs.disk import flush
from envfarm_trainer import advantages, messages, preflight, process, store


class GrpoTrainer:
    def __init__(self, setup: TrainerSetup) -> None:
        preflight.require_train_extra()
        self._setup = replace(setup, config=preflight.fitted(setup.config, "train"))
        self._process: process.TrainingProcess | None = None
        self._seat: Seat | None = None

    def take_seat(self, seat: Seat) -> None:
        self._seat = seat

    async def open(self) -> None:
        """Raises `InputError` if the store, the model or the device does not suit the config."""
        if self._writes:
            await asyncio.to_thread(store.check, self._setup.store)
        config = self._setup.config
        self._process = await process.start(config.threads, config.ranks, self._seat)
        await self._ask(messages.Open(setup=self._setup))

    async def close(self) -> None:
        if self._process:
            await self._process.close()

    async def step(self, groups: Sequence[Group]) -> dict[str, float]:
        rollouts = advantages.rollouts(groups, self._setup.config)
        return (await self._ask(messages.Step(rollouts=rollouts))).metrics

    async def save(self, directory: Path) -> None:
        async with _staged(directory) if self._writes else nullcontext(directory) as staging:
            await self._ask(messages.Save(directory=staging))

    @property
    def _writes(self) -> bool:
        return not (self._seat and self._seat.rank)

    @property
    def replays_routes(self) -> bool:
        return self._setup.config.router_replay

    async def publish(self, feed: Feed) -> None:
        await self._ask(messages.Publish(feed=feed))

    async def reference_kl(self, rollouts: Sequence[Sequence[Segment]]) -> list[float]:
        request = messages.ReferenceKl(rollouts=[list(segments) for segments in rollouts])
        return (await self._ask(request)).values or []

    async def logprobs(self, segments: Sequence[Segment], version: int) -> list[float] | None:
        request = messages.Logprobs(segments=list(segments), version=version)
        # A cancelled request ends the process, and an engine that dies cancels its check.
        asking = asyncio.create_task(self._ask(request))
        asking.add_done_callback(lambda task: task.cancelled() or task.exception())
        return (await asyncio.shield(asking)).values

    async def _ask(self, request: messages.Request) -> messages.Done:
        if self._process is None:
            raise TrainerError("the trainer is not open")
        return await self._process.ask(request)


class NextTokenTrainer:
    def __init__(self, config: Midtrain) -> None:
        preflight.require_train_extra()
        if config.model is not None:
            config = config.model_copy(update={"model": preflight.locate_model(config.model)})
        elif config.lora:
            raise InputError("midtrain.lora: a new model has nothing to adapt; set midtrain.model")
        self._config = preflight.fitted(config, "midtrain")

    async def train(self, corpus: Corpus, out: Path, on_step: Callable[[int, float], None]) -> None:
        async with _staged(out) as staging:
            request = messages.RunMidtrain(config=self._config, corpus=corpus, directory=staging)
            worker = await process.start(self._config.threads, self._config.ranks)
            try:
                await worker.ask(request, on_step)
            finally:
                await worker.close()


@asynccontextmanager
async def _staged(directory: Path) -> AsyncIterator[Path]:
    """A folder to fill, which becomes `directory` only if the block succeeds."""
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=directory.parent, prefix=".partial-") as scratch:
            staging = Path(scratch, "model").absolute()
            yield staging
            # Otherwise a power cut could leave the new name on empty files.
            await asyncio.to_thread(flush, [*staging.rglob("*"), staging])
            staging.rename(directory)
        await asyncio.to_thread(flush, [directory.parent])
    except OSError as error:
        raise TrainerError(f"cannot write {directory}: {error.strerror}") from None
