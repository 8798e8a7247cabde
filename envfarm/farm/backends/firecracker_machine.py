"""A Firecracker guest and its files. A snapshot's folder has the first four.

memory    mapped copy-on-write; for a guest that booted, where its memory is saved
pages-N   what differs from it, if anything does
state     the CPUs and devices
disk      the writable disk, raw and sparse
image     the read-only one
jail/     where the process works
"""

import asyncio
import shutil
import socket
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from envfarm.errors import FarmError, GuestError
from envfarm.farm import host
from envfarm.farm.backends import firecracker_memory as memory
from envfarm.farm.backends import sparse
from envfarm.farm.backends.firecracker_jail import Jail, Programs
from envfarm.farm.backends.firecracker_process import FirecrackerProcess
from envfarm.scratch import Scratch

# Each clone needs its own copy of the pages. Past this, a memory file that they share is better.
_MOST_UNSHARED_BYTES = 64 << 20
_MOST_STATE_BYTES = 16 << 20
# Firecracker waits for the disk when it saves.
_SLOWEST_BYTES_A_SECOND = 4 << 20


class FirecrackerMachine:
    _vmm: FirecrackerProcess

    def __init__(self, programs: Programs, scratch: Scratch) -> None:
        self._programs = programs
        self._scratch = scratch
        self._folder = scratch.path
        self._maps_memory = False

    @property
    def pid(self) -> int:
        return self._vmm.pid

    def pids(self) -> list[int]:
        return [self.pid]

    async def boot(self, config: Mapping[str, object], files: Sequence[Path]) -> None:
        async with self._starting(config, files):
            await self._vmm.call("GET", "/")

    async def restore(self, saved: Path) -> None:
        for file in (saved / "memory", saved / "state", *memory.files(saved)):
            (self._folder / file.name).hardlink_to(file)
        await self.copy_disk(saved)
        await self.revive()

    async def copy_disk(self, saved: Path) -> None:
        await _in_thread(lambda: sparse.copy(saved / "disk", self._folder / "disk"))

    async def revive(self) -> None:
        async with self._starting(None, [self._folder / "memory", self._folder / "state"]):
            await self._vmm.call(
                "PUT",
                "/snapshot/load",
                snapshot_path="state",
                mem_backend={"backend_type": "File", "backend_path": "memory"},
                enable_diff_snapshots=True,
            )
            self._maps_memory = True
            # Loading only maps the memory. Devices first look at it when the guest resumes.
            if memory.files(self._folder):
                await _in_thread(lambda: memory.apply(self._folder, self.pid))
            await self._set_state("Resumed")
        _discard_saved(self._folder)

    @asynccontextmanager
    async def _starting(
        self, config: Mapping[str, object] | None, files: Sequence[Path]
    ) -> AsyncIterator[None]:
        jail = Jail(self._programs, self._folder)
        jail.show(self._folder / "image", *files)
        jail.lend(self._folder / "disk")
        self._vmm = vmm = FirecrackerProcess(jail, config)
        try:
            await vmm.open()
            yield
        except BaseException:
            await vmm.child.end()
            raise

    async def connect(self) -> socket.socket:
        return await self._vmm.connect()

    async def save(self, folder: Path, lasting: bool) -> None:
        try:
            await self._freeze(folder)
            await _in_thread(lambda: sparse.copy(self._folder / "disk", folder / "disk"))
        except BaseException:
            # If they have filled the host's disk, the guest could not go on.
            for file in folder.iterdir():
                file.unlink()
            raise
        finally:
            await self._set_state("Resumed")
        unshared = sum(file.stat().st_size for file in memory.files(folder))
        if lasting or not self._maps_memory or unshared > _MOST_UNSHARED_BYTES:
            await _in_thread(lambda: memory.merge(self._folder / "memory", folder))
        else:
            (folder / "memory").hardlink_to(self._folder / "memory")
        if lasting:
            await host.run([host.require("fallocate"), "--dig-holes", folder / "memory"])

    async def hibernate(self) -> None:
        try:
            await self._freeze(self._folder)
        except BaseException:
            _discard_saved(self._folder)
            with suppress(FarmError):
                await self._set_state("Resumed")
            raise
        await self._vmm.child.end()
        self._vmm.jail.remove()

    async def _freeze(self, folder: Path) -> None:
        """Firecracker cannot save its state alone, so a clone's dirty pages are thrown away."""
        state, dirty = self._folder / "new-state", self._folder / "dirty"
        await self._set_state("Paused")
        try:
            state.touch()
            dirty.touch()
            await self._write_snapshot(
                state, dirty if self._maps_memory else self._folder / "memory"
            )
            if state.stat().st_size > _MOST_STATE_BYTES:
                raise FarmError("Firecracker wrote an oversized state file")
            shutil.copyfile(state, folder / "state")
        finally:
            self._vmm.jail.withdraw(state, dirty)
            state.unlink(missing_ok=True)
            await _in_thread(lambda: dirty.unlink(missing_ok=True))
        if self._maps_memory:
            await _in_thread(lambda: memory.save(self.pid, folder))

    async def _write_snapshot(self, state: Path, dirty: Path) -> None:
        """Pages that changed since the last one are laid over what `dirty` holds."""
        self._vmm.jail.lend(state, dirty)
        await self._vmm.call(
            "PUT",
            "/snapshot/create",
            seconds=(self._folder / "memory").stat().st_size / _SLOWEST_BYTES_A_SECOND,
            snapshot_type="Diff",
            snapshot_path=state.name,
            mem_file_path=dirty.name,
        )

    async def _set_state(self, state: str) -> None:
        await self._vmm.call("PATCH", "/vm", state=state)

    def check(self) -> None:
        """Firecracker hands a failed write to the guest, which must not be blamed for it."""
        try:
            host.require_disk_space(self._folder)
        except (FarmError, OSError) as error:
            raise FarmError(f"the VM was lost: {error}") from None

    async def is_running(self) -> bool:
        return not self._vmm.child.exited.done()

    async def blame(self, symptom: str) -> GuestError | FarmError:
        try:
            self.check()
        except FarmError as error:
            return error
        return await self._vmm.blame(symptom)

    async def close(self) -> None:
        try:
            await self._vmm.child.end()
        finally:
            self._scratch.remove()


def _discard_saved(folder: Path) -> None:
    for file in (folder / "state", *memory.files(folder)):
        file.unlink(missing_ok=True)


async def _in_thread(work: Callable[[], None]) -> None:
    """A cancelled caller waits, or the work could write into a folder that is being removed."""
    done = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        await asyncio.shield(done)
    finally:
        await asyncio.gather(asyncio.shield(done), return_exceptions=True)
