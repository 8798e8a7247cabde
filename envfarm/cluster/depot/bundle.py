"""A folder in the store: `NAME/SHA256.zst` for each part, and `NAME/manifest`, written last.

Two uploads under one name cannot mix, as each manifest names its own parts by their hashes.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import TypeVar

import zstandard

from envfarm.cluster.depot.manifest import PART_BYTES, Manifest, decode, encode, members_of, sha256
from envfarm.cluster.depot.parts import Parts
from envfarm.cluster.depot.store import Store, StoreFault
from envfarm.controller.concurrency import concurrently

T = TypeVar("T")

_PARTS_AT_ONCE = 4
# Damage on the way is gone at the next read.
_READS = 3


class Damaged(StoreFault):
    """A part is missing or has other bytes. Another upload mends it."""


async def look_up(store: Store, name: str) -> Manifest | None:
    return decode(Manifest, await store.get(f"{name}/manifest"))


async def upload(store: Store, name: str, folder: Path, label: str = "") -> Manifest:
    files = await asyncio.to_thread(members_of, folder)
    parts = Parts(folder, files, PART_BYTES)
    stored: dict[int, tuple[str, int]] = {}

    async def send(number: int) -> None:
        if packed := await asyncio.to_thread(_pack, parts, number):
            digest, data = packed
            await store.put(f"{name}/{digest}.zst", data)
            stored[number] = digest, len(data)

    await _for_each(await asyncio.to_thread(parts.with_data), send)
    manifest = Manifest(
        stamp=secrets.token_hex(8),
        label=label,
        part_bytes=PART_BYTES,
        files=files,
        parts={number: digest for number, (digest, _) in sorted(stored.items())},
        stored_bytes=sum(size for _, size in stored.values()),
    )
    await store.put(f"{name}/manifest", encode(manifest))
    return manifest


async def download(store: Store, name: str, manifest: Manifest, folder: Path) -> None:
    """Into an empty folder, which is of no use unless this returns."""
    parts = Parts(folder, manifest.files, manifest.part_bytes)

    def unpack(number: int, data: bytes) -> bool:
        if sha256(data) != manifest.parts[number]:
            return False
        try:
            with zstandard.ZstdDecompressor().stream_reader(data) as reader:
                plain = reader.read(max(parts.size(number), 0) + 1)
        except zstandard.ZstdError:
            return False
        if is_whole := len(plain) == parts.size(number):
            parts.write(number, plain)
        return is_whole

    async def fetch(number: int) -> None:
        for _ in range(_READS):
            data = await store.get(f"{name}/{manifest.parts[number]}.zst")
            if await to_its_end(unpack, number, data or b""):
                return
        fault = "is missing" if data is None else "does not match its hash"
        raise Damaged(f"{name} in the store {store.url} is damaged: part {number} {fault}")

    await to_its_end(parts.create)
    await _for_each(manifest.parts, fetch)
    await to_its_end(parts.finish)


async def to_its_end(work: Callable[..., T], *arguments: object) -> T:
    """A cancelled caller waits, or the work could write into a folder that is being removed."""
    done = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(done)
    finally:
        await asyncio.gather(asyncio.shield(done), return_exceptions=True)


def _pack(parts: Parts, number: int) -> tuple[str, bytes] | None:
    if not (plain := parts.read(number)):
        return None
    data = zstandard.ZstdCompressor(level=1).compress(plain)
    return sha256(data), data


async def _for_each(numbers: Iterable[int], work: Callable[[int], Awaitable[None]]) -> None:
    left = iter(numbers)

    async def worker() -> None:
        for number in left:
            await work(number)

    await concurrently(worker() for _ in range(_PARTS_AT_ONCE))
