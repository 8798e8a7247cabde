"""Where a version lies in the weight store. Unlike `weights`, this needs no torch."""

from pathlib import Path


def checkpoint(store: Path, version: int) -> Path:
    return store.absolute() / f"version-{version:06}"
