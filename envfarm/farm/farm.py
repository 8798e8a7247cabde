"""The farm: the one owner of every VM in this process."""

import asyncio
import logging
import os
import resource
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Self

import psutil

from envfarm import plugins
from envfarm.config import FarmConfig
from envfarm.errors import FarmError, GuestError, InputError
from envfarm.farm import host
from envfarm.farm.admission import VM_FLOOR_MIB, CpuClaim, MemoryBudget
from envfarm.farm.backends.protocol import Backend, Machine, MachineSpec, SavedState
from envfarm.farm.images import get_image
from envfarm.farm.link import Link
from envfarm.farm.runtime import Runtime, get_runtime
from envfarm.farm.snapshot import Snapshot, cached_snapshot
from envfarm.farm.stopwatch import waiting_on_farm
from envfarm.farm.trees import put_tree
from envfarm.farm.vm import VM, start_standby
from envfarm.files import Tree
from envfarm.inputs import suggest, validate
from envfarm.task import WORKSPACE, Task

_log = logging.getLogger(__name__)

_BOOT_SECONDS = 180


class Farm:
    """Builds snapshots and restores clones of them, within a memory budget and CPU slots.

    By default the budget is three quarters of the available memory, with a slot for each CPU.
    """

    def __init__(
        self,
        backend: str = "auto",
        *,
        memory_mib: int | None = None,
        cpu_slots: int | None = None,
        vm_memory_mib: int = FarmConfig().vm_memory_mib,
    ) -> None:
        sizes = {"memory_mib": memory_mib, "cpu_slots": cpu_slots, "vm_memory_mib": vm_memory_mib}
        validate(FarmConfig, sizes, "farm")
        if memory_mib and memory_mib < VM_FLOOR_MIB:
            raise InputError(f"farm.memory_mib: one VM needs at least {VM_FLOOR_MIB}")
        name = "qemu" if backend == "auto" else backend
        if name not in (known := plugins.registered("backends")):
            raise InputError(f"unknown backend '{name}'{suggest(name, ['auto', *known])}")
        self._backend: Backend = plugins.load("backends", "backend", name)()
        available_mib = psutil.virtual_memory().available >> 20
        self._memory = MemoryBudget(memory_mib or max(VM_FLOOR_MIB, available_mib * 3 // 4))
        self._cpu_slots = asyncio.Semaphore(cpu_slots or len(os.sched_getaffinity(0)))
        self._vm_memory_mib = vm_memory_mib
        self._runtime: Runtime | None = None
        self._snapshots: dict[tuple[str, ...], Snapshot] = {}
        self._building: dict[tuple[str, ...], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._links: set[Link] = set()

    async def __aenter__(self) -> Self:
        host.check_platform()
        host.require("setpriv")
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        runtime = await get_runtime()
        await self._backend.prepare(runtime)
        self._runtime = runtime
        _log.info("backend: %s", self.description)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._runtime = None
        await asyncio.gather(*(link.close() for link in self._links))

    @property
    def description(self) -> str:
        """The backend that was chosen, in words."""
        return self._backend.description

    @property
    def open_vms(self) -> int:
        return len(self._links)

    async def snapshot(self, source: str | Task, *, standby: Sequence[str] = ()) -> Snapshot:
        """The snapshot of a booted image, or of a task with its workspace in place. Cached.

        `standby` is a program to start before the snapshot. It loads what it needs and sends
        itself SIGSTOP; in each clone, `VM.resume` then runs the rest of it.
        """
        if isinstance(source, Task):
            snapshot = await self.snapshot(source.image, standby=standby)
            return replace(snapshot, workspace=source.workspace)
        name = (source, *standby)
        with waiting_on_farm():
            async with self._building[name]:
                if name not in self._snapshots:
                    self._snapshots[name] = await (
                        self._with_standby(source, standby) if standby else self._booted(source)
                    )
        return self._snapshots[name]

    @asynccontextmanager
    async def restore(self, snapshot: Snapshot) -> AsyncIterator[VM]:
        """A copy-on-write clone with a fresh clock and random state. Waits for room to run it."""
        start = partial(self._backend.restore, snapshot.spec, snapshot.state)
        async with self._open(start, snapshot.spec, snapshot.workspace) as vm:
            yield vm

    async def _booted(self, name: str) -> Snapshot:
        runtime, image = self._require_open(), await get_image(name)
        spec = MachineSpec(runtime, image.disk, self._vm_memory_mib)

        async def build(state: SavedState) -> None:
            _log.info("booting the %s image for its snapshot (once)", name)
            async with self._open(partial(self._backend.boot, spec), spec, {}) as vm:
                await put_tree(vm, WORKSPACE, {})
                for command in image.recipe.warm:
                    await vm.exec(command, timeout=_BOOT_SECONDS)
                await vm.link.save(state)

        parts = (self._backend.fingerprint, runtime.digest, image.digest, image.recipe.warm)
        return await cached_snapshot(spec, parts, build)

    async def _with_standby(self, name: str, argv: Sequence[str]) -> Snapshot:
        base = await self.snapshot(name)

        async def build(state: SavedState) -> None:
            _log.info("saving a %s snapshot with a grader's program loaded (once)", name)
            async with self.restore(base) as vm:
                await start_standby(vm, argv, _BOOT_SECONDS)
                await vm.link.save(state)

        return await cached_snapshot(base.spec, (base.state.memory.parent.name, *argv), build)

    @asynccontextmanager
    async def _open(
        self, start: Callable[[], Awaitable[Machine]], spec: MachineSpec, workspace: Tree
    ) -> AsyncIterator[VM]:
        cpu = CpuClaim(self._cpu_slots)
        async with AsyncExitStack() as stack:
            try:
                with waiting_on_farm():
                    memory = await stack.enter_async_context(self._memory.admit())
                    async with cpu.working():
                        self._require_open()
                        link = Link(await start(), cpu, memory)
                        self._links.add(link)
                        stack.push_async_callback(self._close, link)
                        await link.wake(_BOOT_SECONDS)
                        vm = VM(link, spec)
                        if workspace:
                            await put_tree(vm, WORKSPACE, workspace)
            except (GuestError, OSError) as error:
                # No untrusted code has run yet, so whatever went wrong is the farm's fault.
                raise FarmError(f"cannot start a VM: {error}") from error
            yield vm

    async def _close(self, link: Link) -> None:
        self._links.discard(link)
        with waiting_on_farm():
            await link.close()

    def _require_open(self) -> Runtime:
        if self._runtime is None:
            raise FarmError("the farm is not open; use it in `async with`")
        return self._runtime
