"""Follows the weight store with the checkpoint folders that engines load."""

import hashlib
import shutil
from itertools import count
from pathlib import Path

from envfarm.config.engine import EngineConfig, are_local
from envfarm.errors import InputError, PolicyError
from envfarm.scratch import Scratch
from envfarm_trainer.deltas.checkpoints import rebuild
from envfarm_trainer.deltas.following import catch_up
from envfarm_trainer.deltas.format import Reader
from envfarm_trainer.deltas.pieces import take_apart
from envfarm_trainer.store import Store

_CHECKPOINTS = "checkpoints"


class Mirror:
    """It keeps the version that engines have, and the next."""

    def __init__(self, store: Store, config: EngineConfig, urls: list[str], pool: str = "") -> None:
        """Pools may share a disk, so each has folders of its own."""
        suffix = pool and f"-{pool}"
        self._store = store
        self._held: tuple[int, Path] | None = None
        self._serial = count()
        if config.folder:
            # The same for a resumed run, which thus removes what the killed one left.
            name = f"envfarm-{hashlib.sha256(store.url.encode()).hexdigest()[:12]}{suffix}"
            self._root = Path(config.folder).expanduser().absolute() / name
        elif store.folder:
            self._root = store.folder / (_CHECKPOINTS + suffix)
        elif are_local(urls):
            self._scratch = Scratch()
            self._root = self._scratch.path / _CHECKPOINTS
        else:
            raise InputError(
                "sampling.engine.folder: with a remote train.weights.store, name a folder"
                " that this machine and every engine see at the same path"
            )

    def fetch(self, version: int) -> Path:
        """Raises `PolicyError` unless the folder is the trainer's checkpoint, byte for byte."""
        if self._held and self._held[0] == version:
            return self._held[1]
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            built = catch_up(self._store, self._held, version, self._advance)
            folder = built.rename(self._root / f"version-{version:06}")
        except OSError as error:
            raise PolicyError(f"cannot write to {self._root}: {error.strerror}") from None
        self._held = version, folder
        return folder

    def close(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)

    def _advance(self, old: Path | None, delta: Reader) -> Path:
        self._keep_only(old)
        new = self._root / str(next(self._serial))
        try:
            rebuild(delta, take_apart(old)[0] if old else (), new)
        except OSError as error:
            raise InputError(f"cannot rebuild it in {self._root}: {error.strerror}") from None
        return new

    def _keep_only(self, wanted: Path | None) -> None:
        for path in set(self._root.iterdir()) - {wanted, self._held and self._held[1]}:
            shutil.rmtree(path, ignore_errors=True)
