"""A QEMU guest and its files. A snapshot's folder has the same ones, less the top of the disk.

memory    mapped copy-on-write
pages     what differs from it, if anything does
devices   all other state
disk-N    the writable disk's frozen layers: a raw one, then qcow2
disk      this guest's own layer
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from envfarm.errors import FarmError, GuestError
from envfarm.farm import host
from envfarm.farm.backends import pages, sparse
from envfarm.farm.backends.qemu_process import QemuProcess
from envfarm.scratch import Scratch

# Each clone needs its own copy of `pages`. Past this size, a memory file that they share is better.
_MOST_UNSHARED_BYTES = 64 << 20
# The host's cache is enough, since no guest outlives its host.
_FILE = "driver=file,locking=off,cache.no-flush=on"


class QemuMachine:
    _qemu: QemuProcess

    def __init__(self, argv: Sequence[str], scratch: Scratch) -> None:
        self._argv = argv
        self._scratch = scratch
        self._folder = scratch.path
        # A pause that ended during a snapshot would let the guest change under it.
        self._stops = asyncio.Lock()

    @property
    def pid(self) -> int:
        return self._qemu.child.pid

    def pids(self) -> list[int]:
        return [self.pid]

    async def boot(self, kernel_options: Sequence[str]) -> None:
        await self._start(kernel_options, None)

    async def revive(self) -> None:
        with (self._folder / "devices").open("rb") as devices:
            await self._start(("-serial", "null", "-incoming", "defer"), devices.fileno())
        # They are in the process now, and may be links to a snapshot's.
        for name in ("devices", "pages"):
            (self._folder / name).unlink(missing_ok=True)

    async def _start(self, options: Sequence[str], devices: int | None) -> None:
        argv = [*self._argv, *self._disk_options(), *options]
        self._qemu = qemu = QemuProcess(argv, self._folder, [] if devices is None else [devices])
        try:
            await qemu.monitor.open()
            if (changed := self._folder / "pages").exists():
                await asyncio.to_thread(pages.apply, changed, *self._memory())
            if devices is not None:
                await qemu.load_devices(devices)
        except FarmError:
            raise FarmError(f"QEMU did not start: {await self._failure()}") from None
        except BaseException:
            await qemu.end()
            raise

    async def _failure(self) -> str:
        try:
            return await self._qemu.child.describe_failure()
        finally:
            await self._qemu.end()

    def _layers(self) -> list[str]:
        return [f"disk-{n}" for n in range(len(list(self._folder.glob("disk-*"))))]

    def _disk_options(self) -> list[str]:
        below, *layers = self._layers()
        options = ["-blockdev", f"node-name={below},filename={below},read-only=on,{_FILE}"]
        for layer in (*layers, "disk"):
            file = ",".join(f"file.{option}" for option in (*_FILE.split(","), f"filename={layer}"))
            access = f"read-only={'off' if layer == 'disk' else 'on'},cache.no-flush=on"
            options += [
                "-blockdev",
                f"node-name={layer},driver=qcow2,{access},{file},backing={below}",
            ]
            below = layer
        # A failure of the host's disk pauses the guest, which must not be blamed for it.
        return [*options, "-device", "virtio-blk-device,drive=disk,werror=stop,rerror=stop"]

    def _memory(self) -> tuple[Path, int]:
        return Path(f"/proc/{self.pid}/mem"), pages.mapped_at(self.pid, self._folder / "memory")

    async def connect(self) -> socket.socket | None:
        connection, self._qemu.agent = self._qemu.agent, None
        return connection

    async def save(self, folder: Path, lasting: bool) -> None:
        layers = self._layers()
        async with self._stops:
            try:
                await self._freeze(folder)
                await asyncio.to_thread(
                    sparse.copy, self._folder / "disk", folder / f"disk-{len(layers)}"
                )
            finally:
                await self._qemu.monitor.call("cont")
        for layer in layers:
            (folder / layer).hardlink_to(self._folder / layer)
        if lasting or (folder / "pages").stat().st_size > _MOST_UNSHARED_BYTES:
            await asyncio.to_thread(_merge, self._folder / "memory", folder)
        else:
            (folder / "memory").hardlink_to(self._folder / "memory")
        if lasting:
            await host.run([host.require("fallocate"), "--dig-holes", folder / "memory"])

    async def hibernate(self) -> None:
        async with self._stops:
            try:
                await self._freeze(self._folder)
            except BaseException:
                for name in ("devices", "pages"):
                    (self._folder / name).unlink(missing_ok=True)
                with suppress(FarmError):
                    await self._qemu.monitor.call("cont")
                raise
            await self._qemu.end()

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        async with self._stops:
            await self._qemu.monitor.call("stop")
            try:
                yield
            finally:
                # In any other state it had stopped by itself, and `blame` must find that.
                if await self._qemu.status() == "paused":
                    await self._qemu.monitor.call("cont")

    async def _freeze(self, folder: Path) -> None:
        """Stopping the guest also brings its disk's file up to date."""
        call = self._qemu.monitor.call
        await call("stop")
        # Despite its name this needs no Xen: it writes all state except memory.
        await call("xen-save-devices-state", filename=str(folder / "devices"), live=False)
        await asyncio.to_thread(self._save_pages, folder / "pages")

    def _save_pages(self, target: Path) -> None:
        source, address = self._memory()
        runs = pages.private_runs(self.pid, address, (self._folder / "memory").stat().st_size)
        pages.save(runs, source, address, target)

    def check(self) -> None:
        """QEMU pauses the guest before it can see a failure of the host."""

    async def is_running(self) -> bool:
        async with self._stops:
            return await self._qemu.is_running()

    async def blame(self, symptom: str) -> GuestError | FarmError:
        async with self._stops:
            return await self._qemu.blame(symptom)

    async def close(self) -> None:
        try:
            await self._qemu.end()
        finally:
            self._scratch.remove()


def _merge(base: Path, folder: Path) -> None:
    sparse.copy(base, folder / "memory")
    pages.apply(folder / "pages", folder / "memory")
    (folder / "pages").unlink()
