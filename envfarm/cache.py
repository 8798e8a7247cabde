"""The on-disk cache. An entry is a folder that is built once, under a lock, and appears whole."""

import asyncio
import hashlib
import os
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path

from filelock import AsyncFileLock

from envfarm.errors import FarmError
from envfarm.paths import home


def key(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


async def entry(kind: str, name: str, build: Callable[[Path], Awaitable[None]]) -> Path:
    """The entry's folder. If it is missing, `build` fills an empty one."""
    path = home() / kind / name
    try:
        if not path.is_dir():
            path.parent.mkdir(parents=True, exist_ok=True)
            async with AsyncFileLock(path.with_name(f"{name}.lock"), run_in_executor=False):
                if not path.is_dir():
                    await _build(path, build)
    except OSError as error:
        raise FarmError(f"cannot write the cache in {home()}: {error}") from error
    return path


async def _build(path: Path, build: Callable[[Path], Awaitable[None]]) -> None:
    partial = path.with_name(f"{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        await build(partial)
        await asyncio.to_thread(_flush, partial)
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _flush(folder: Path) -> None:
    """Without this, a power cut could leave an entry with the right name and empty files."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
