"""Small objects under an fsspec URL. Each call is safe to repeat, and is repeated if it fails."""

import asyncio
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from envfarm.cluster.depot import credentials
from envfarm.errors import FarmError
from envfarm.store_keys import cause_of

T = TypeVar("T")

LAYOUT = "v1"
WAITS: Sequence[float] = (0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0)
_CALL_SECONDS = 120.0
_MOST_CALLS = 8

_kept: dict[tuple[str, str], tuple[Any, str]] = {}


class StoreFault(FarmError):
    """The store cannot be reached, read or written."""


class Store:
    def __init__(
        self, url: str, waits: Sequence[float] | None = None, seconds: float = _CALL_SECONDS
    ) -> None:
        self.url = url
        self._waits = WAITS if waits is None else waits
        self._seconds = seconds
        self._calls = asyncio.Semaphore(_MOST_CALLS)
        # Some backends serve one thread at a time.
        self._idle: list[tuple[Any, str]] = []

    async def get(self, name: str) -> bytes | None:
        def get(fs: Any, path: str) -> bytes | None:
            with suppress(FileNotFoundError):
                return bytes(fs.cat_file(path))
            return None

        return await self._call(get, name)

    async def put(self, name: str, data: bytes) -> None:
        def put(fs: Any, path: str) -> None:
            # Object stores have no folders, and would make a bucket of a misspelt name.
            if not fs.async_impl:
                fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            if isinstance(fs, LocalFileSystem):
                _replace(fs, path, data)
            else:
                fs.pipe_file(path, data)

        await self._call(put, name)

    async def remove(self, name: str) -> None:
        """An object, or all that lies under the name."""

        def remove(fs: Any, path: str) -> None:
            fs.invalidate_cache()
            with suppress(FileNotFoundError):
                fs.rm(path, recursive=True)

        await self._call(remove, name)

    async def _call(self, call: Callable[[Any, str], T], name: str) -> T:
        waits = iter(self._waits)
        while True:
            try:
                async with self._calls, asyncio.timeout(self._seconds):
                    return await _abandonable(lambda: self._on_a_connection(call, name))
            except Exception as error:  # The backends' errors share no base class.
                is_final = isinstance(error, ImportError)
                if is_final or (wait := next(waits, None)) is None:
                    raise StoreFault(f"the store {self.url} failed: {cause_of(error)}") from None
            # Or all hosts would come back at once.
            await asyncio.sleep(wait * secrets.SystemRandom().uniform(0.5, 1.5))

    def _on_a_connection(self, call: Callable[[Any, str], T], name: str) -> T:
        try:
            fs, root = self._idle.pop()
        except IndexError:
            fs, root = _connect(self.url)
        result = call(fs, f"{root.rstrip('/')}/{LAYOUT}/{name}")
        self._idle.append((fs, root))
        return result


def _connect(url: str) -> tuple[Any, str]:
    """An async backend serves many threads and reconnects by itself, so it is kept for good.

    If s3fs were collected, it would close its client on whichever loop is running, and fail aloud.
    """
    key = url, repr(credentials.gather([url]))
    if key in _kept:
        return _kept[key]
    # fsspec's own cache would keep a broken connection, or an old login.
    fs, root = fsspec.url_to_fs(url, skip_instance_cache=True)
    if not fs.async_impl:
        return fs, root
    fs.dircache.use_listings_cache = False
    return _kept.setdefault(key, (fs, root))


def _replace(fs: Any, path: str, data: bytes) -> None:
    draft = f"{path}.{secrets.token_hex(8)}.draft"
    try:
        fs.pipe_file(draft, data)
        fs.mv(draft, path)
    except OSError:
        with suppress(OSError):
            fs.rm_file(draft)
        raise


async def _abandonable(work: Callable[[], T]) -> T:
    """A pool's thread would keep the process from exiting for as long as a server is silent."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
