"""Builds each snapshot once, and keeps those that are in use at hand.

An image is booted and saved. A task's set-up runs in a clone of that, which is saved in turn, and
a grader's standby program in a clone of either.
"""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakValueDictionary

from envfarm import cache
from envfarm.errors import FarmError, GuestError, StartError
from envfarm.farm import agent_files, provision
from envfarm.farm.backends.protocol import Backend, Capability, MachineSpec
from envfarm.farm.context import Context
from envfarm.farm.images.shelf import Shelf
from envfarm.farm.images.source import Source, building
from envfarm.farm.runtime import Runtime
from envfarm.farm.snapshot import Saved, Snapshot, Step
from envfarm.farm.supply import BUILD_FILE, Supply
from envfarm.farm.vm import VM, start_standby
from envfarm.task import Task

_log = logging.getLogger(__name__)

_STEP_SECONDS = 600
# Each is a lease, which keeps the cache from evicting it.
_MOST_KEPT = 32


class Host(Protocol):
    def boot(self, spec: MachineSpec) -> AbstractAsyncContextManager[VM]: ...

    def restore(self, snapshot: Snapshot) -> AbstractAsyncContextManager[VM]: ...


class Catalog:
    def __init__(self, host: Host, backend: Backend, runtime: Runtime, supply: Supply) -> None:
        self._supply = supply
        self._host = host
        self._runtime = runtime
        self._origin = backend.fingerprint
        self._saves_processes = Capability.MEMORY_SNAPSHOTS in backend.capabilities
        self._shelf = Shelf()
        self._known: WeakValueDictionary[str, Saved] = WeakValueDictionary()
        self._recent: deque[Saved] = deque(maxlen=_MOST_KEPT)
        self._building: dict[str, asyncio.Task[Saved]] = {}

    async def of_image(self, name: str, cpus: int, memory_mib: int, disk_mib: int) -> Snapshot:
        sizes, source = (cpus, memory_mib, disk_mib), await self._shelf.source(name)
        boot = partial(self._boot, name, source, sizes)
        saved = await self._once(cache.key(source.identity, sizes), boot)
        return Snapshot(saved, context=Context.of_image(saved.spec.image))

    async def of_task(self, base: Snapshot, task: Task) -> Snapshot:
        context, egress = base.context.for_task(task), tuple(task.network.rollout)
        base = replace(base, park=task.park, egress=egress, context=context, is_watched=True)
        if not provision.needs_own_snapshot(task):
            return replace(await self.with_workspace(base), workspace=task.workspace)
        saved = await self._derive(
            base.saved,
            provision.identity(task, context),
            f"setting up task {task.name} for its snapshot (once)",
            prepare=partial(provision.set_up, task, context),
            launch=partial(_start_task, task, context),
        )
        return replace(base, saved=saved)

    async def with_workspace(self, base: Snapshot) -> Snapshot:
        """An image's snapshot has the image's own workspace ready, for root."""
        context = replace(base.context, env={})
        ready = Context.of_image(base.saved.spec.image).workspace
        if context.workspace == ready and not context.user:
            return base
        saved = await self._derive(
            base.saved,
            context.identity,
            f"saving a snapshot with {context.workspace} ready for {context.user or 'root'} (once)",
            prepare=partial(provision.make_workspace, context),
            launch=partial(provision.watch, context),
        )
        return replace(base, saved=saved)

    async def with_standby(self, base: Snapshot, argv: Sequence[str]) -> Snapshot:
        message = "saving a snapshot with a grader's program loaded (once)"
        identity = tuple(argv), base.context.identity
        launch = partial(_stand_by, argv, base.context)
        return replace(base, saved=await self._derive(base.saved, identity, message, None, launch))

    async def with_agent(self, base: Snapshot, name: str) -> Snapshot:
        if agent_files.overlaps(workspace := base.context.workspace):
            raise StartError(
                f"agent.image: {agent_files.FOLDER} overlaps the workspace {workspace}"
            )
        source = await self._shelf.source(name)
        saved = await self._derive(
            base.saved,
            (agent_files.FOLDER, source.identity),
            f"saving a snapshot with the agent from {name} (once)",
            prepare=partial(agent_files.install, name, source),
            launch=partial(agent_files.warm, source) if self._saves_processes else _nothing,
        )
        return replace(base, saved=saved)

    async def close(self) -> None:
        for build in self._building.values():
            build.cancel()
        await asyncio.gather(*self._building.values(), return_exceptions=True)
        self._recent.clear()

    async def _once(self, key: str, build: Callable[[], Coroutine[Any, Any, Saved]]) -> Saved:
        """Those who ask during a build share its result, or its failure."""
        if not ((saved := self._known.get(key)) and saved.is_intact()):
            if key not in self._building:
                self._building[key] = asyncio.create_task(build())
                self._building[key].add_done_callback(partial(self._on_built, key))
            await asyncio.wait([task := self._building[key]])
            if task.cancelled():
                raise FarmError("the farm was closed")
            saved = task.result()
        if saved not in self._recent:
            self._recent.append(saved)
        return saved

    def _on_built(self, key: str, task: asyncio.Task[Saved]) -> None:
        del self._building[key]
        if not task.cancelled() and not task.exception():
            self._known[key] = task.result()

    async def _boot(self, name: str, source: Source, sizes: tuple[int, int, int]) -> Saved:
        image = await source.image(building)
        spec = MachineSpec(self._runtime, image, *sizes)
        context = Context.of_image(image).with_user(None)

        async def warm(vm: VM) -> None:
            _log.info("booting the %s image for its snapshot (once)", name)
            # A task may name a workspace of its own, where the image's cannot be used.
            with suppress(StartError):
                await provision.make_workspace(context, vm)
            for command in image.warm if self._saves_processes else ():
                await (await vm.within(context)).exec(command, timeout=_STEP_SECONDS)
            with suppress(StartError):
                await provision.watch(context, vm)

        runtime = (self._runtime.digest, self._runtime.kernel_arguments)
        key = cache.key(self._origin, runtime, image.digest, image.warm, sizes, context.identity)
        return await self._cached(key, spec, lambda: self._host.boot(spec), [warm])

    async def _derive(
        self, base: Saved, identity: object, message: str, prepare: Step | None, launch: Step
    ) -> Saved:
        """`prepare` changes files, and `launch` starts processes."""

        async def announce(vm: VM) -> None:
            _log.info("%s", message)

        async def build() -> Saved:
            relaunch = () if self._saves_processes else (*base.relaunch, launch)
            if relaunch and not prepare:
                return replace(base, relaunch=relaunch)
            steps: list[Step] = [announce, prepare] if prepare else [announce]
            if self._saves_processes:
                steps.append(launch)
            start = partial(self._host.restore, Snapshot(replace(base, relaunch=()), park=False))
            saved = replace(await self._cached(key, base.spec, start, steps), relaunch=relaunch)
            if relaunch:
                # A service that cannot start fails here, as it does where processes are saved.
                async with self._host.restore(Snapshot(saved)):
                    pass
            return saved

        return await self._once(key := cache.key(base.build, identity), build)

    async def _cached(
        self,
        key: str,
        spec: MachineSpec,
        open_vm: Callable[[], AbstractAsyncContextManager[VM]],
        steps: Sequence[Step],
    ) -> Saved:
        async def fill(folder: Path) -> None:
            try:
                async with open_vm() as vm:
                    for step in steps:
                        await step(vm)
                    await _save(vm, folder)
            except GuestError as error:
                raise FarmError(f"cannot make a snapshot: {error}") from error
            (folder / BUILD_FILE).write_text(secrets.token_hex(16))

        entry = await self._supply.snapshot(key, fill)
        return Saved(spec, entry, self._origin, (entry.path / BUILD_FILE).read_text())


async def _start_task(task: Task, context: Context, vm: VM) -> None:
    await provision.start_services(task, context, vm)
    await provision.watch(context, vm)


async def _stand_by(argv: Sequence[str], context: Context, vm: VM) -> None:
    await start_standby(await provision.enter(context, vm), argv, _STEP_SECONDS)


async def _nothing(vm: VM) -> None:
    pass


async def _save(vm: VM, folder: Path) -> None:
    await vm.link.call("adopt")
    await vm.link.call("sync", seconds=_STEP_SECONDS)
    await vm.link.save(folder, lasting=True)
