"""Where a run's weights travel. Nothing there outlives the process that trains."""

import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from envfarm import cache
from envfarm.config import RunConfig
from envfarm.runs import rows
from envfarm.store_keys import hide_keys

_log = logging.getLogger(__name__)


def weight_store(run: Path, run_id: str, config: RunConfig) -> str:
    return store_within(config.train.weights.store if config.train else None, run, run_id)


def store_within(shared: str | None, run: Path, run_id: str) -> str:
    if not shared:
        return str(run.absolute() / rows.WEIGHTS)
    # With the path, so that a copy of a run has a store of its own.
    return f"{shared.rstrip('/')}/run-{cache.key(run_id, os.path.realpath(run))[:16]}"


def is_url(store: str) -> bool:
    return "://" in store


def remove_store(store: str) -> None:
    if not is_url(store):
        shutil.rmtree(store, ignore_errors=True)
        return
    try:
        # It comes with the `train` extra.
        import fsspec  # type: ignore[import-untyped, unused-ignore]

        filesystem, path = fsspec.url_to_fs(store)
        with suppress(FileNotFoundError):
            filesystem.rm(path, recursive=True)
    except Exception as error:  # Each kind of store has errors of its own.
        _log.warning("cannot remove the weights in %s: %s", store, hide_keys(str(error)))
