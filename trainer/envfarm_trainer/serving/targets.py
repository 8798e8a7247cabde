"""How the embedded sampler and engines each take weights of either kind of store."""

import asyncio
import secrets
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from envfarm.config import Sampling
from envfarm.config.engine import EngineConfig
from envfarm.episode import Segment
from envfarm.errors import InputError, PolicyError
from envfarm.scratch import Scratch
from envfarm_trainer.remote.faults import Fault, Mismatch, Unfit
from envfarm_trainer.sampler import Sampler
from envfarm_trainer.store import Store
from envfarm_trainer.thread import LAYER_SECONDS, WorkerThread

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from envfarm_trainer.policy import HfPolicy
    from envfarm_trainer.remote.mirror import Mirror
    from envfarm_trainer.remote.pool import Pool
    from envfarm_trainer.weights import Staged, Weights


class _Folders:
    """The checkpoints that this server has rebuilt, apart from those of the run that it follows."""

    def __init__(self, parent: str | None) -> None:
        self._scratch = Scratch()
        base = Path(parent).expanduser().absolute() if parent else self._scratch.path
        self.root = base / f"envfarm-serve-{secrets.token_hex(6)}"
        self.thread = WorkerThread("checkpoints")
        self._mirror: Mirror | None = None
        self._last = ("", -1)

    def fetch(self, store: str, version: int) -> Path:
        from envfarm_trainer.remote.mirror import Mirror

        if self._mirror is None or store != self._last[0] or version <= self._last[1]:
            self._mirror = Mirror(Store(store), EngineConfig(folder=str(self.new())), [])
        folder = self._mirror.fetch(version)
        self._last = store, version
        return folder

    def new(self) -> Path:
        return self.root / secrets.token_hex(6)

    def keep_only(self, *wanted: Path | None) -> None:
        for path in self.root.glob("*"):
            if not any(each and each.is_relative_to(path) for each in wanted):
                shutil.rmtree(path, ignore_errors=True)

    async def close(self) -> None:
        await self.thread.close(LAYER_SECONDS)
        await asyncio.to_thread(shutil.rmtree, self.root, ignore_errors=True)
        self._scratch.remove()


class SamplerTarget:
    def __init__(self, policy: "HfPolicy", sampler: Callable[[], Sampler]) -> None:
        self._policy, self._sampler = policy, sampler
        self._folders = _Folders(None)

    async def check(self) -> None:
        """It can always take weights."""

    async def load_version(self, store: str, version: int, is_for_engines: bool) -> None:
        # A swap empties the cache, so swaps in quick succession could starve a long context.
        await self._sampler().first_in_line_advances()
        if not is_for_engines:
            await self._policy.load_weights(store, version)
            return
        folder = await self._folders.thread.run(self._folders.fetch, store, version)
        await self._folders.thread.run(self._folders.keep_only, folder)
        await self.load_checkpoint(folder, version)

    async def load_checkpoint(self, folder: Path, version: int) -> None:
        def stage(weights: "Weights") -> "Staged":
            from envfarm_trainer.serving import reference

            with reference.loading(version):
                return weights.stage_model(reference.load_checkpoint(folder), version)

        await self._policy.swap(stage)

    async def close(self) -> None:
        await self._folders.close()


class EngineTarget:
    """In a trainer's place, a copy of the model in this process scores the canary."""

    def __init__(
        self, pool: Callable[[], "Pool"], model: Callable[[], str], sampling: Sampling
    ) -> None:
        self._pool, self._model, self._sampling = pool, model, sampling
        self._folders = _Folders(sampling.engine.folder)
        self._reference: tuple[int, PreTrainedModel] | None = None

    async def check(self) -> None:
        for member in self._pool().members:
            try:
                await member.check_updatable()
            except Unfit as fault:
                raise InputError(f"--store: {fault}") from None
            except Fault:
                continue  # It is asked again when it joins.

    async def load_version(self, store: str, version: int, is_for_engines: bool) -> None:
        folder = await self._folders.thread.run(self._folders.fetch, store, version)
        await self._load(folder, version, None if is_for_engines else self._folders.new())

    async def load_checkpoint(self, folder: Path, version: int) -> None:
        await self._load(folder, version, None)

    async def logprobs(self, segments: Sequence[Segment], version: int) -> list[float] | None:
        from envfarm_trainer.serving.reference import score

        if self._reference is None or self._reference[0] != version:
            return None
        return await self._folders.thread.run(score, self._reference[1], segments)

    async def close(self) -> None:
        await self._folders.close()

    async def _load(self, folder: Path, version: int, converted: Path | None) -> None:
        from envfarm_trainer.serving import reference

        def prepare() -> "PreTrainedModel":
            with reference.loading(version):
                return reference.prepare(self._model(), self._sampling, folder, converted)

        pool, thread = self._pool(), self._folders.thread
        try:
            # Before any engine is touched, as a load that fails there cannot be undone.
            self._reference = version, await thread.run(prepare)
            await self._advance(pool, version, converted or folder)
        finally:
            await thread.run(self._folders.keep_only, folder, pool.board.folder)

    async def _advance(self, pool: "Pool", version: int, folder: Path) -> None:
        try:
            await pool.advance(version, folder)
        except PolicyError:
            # Otherwise no engine is up, and each loads this version when it is back.
            if pool.board.fatal:
                raise Mismatch(str(pool.board.fatal)) from None
