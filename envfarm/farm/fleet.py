"""The one owner of a farm's VMs: it starts them, lends them out and ends them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial

from envfarm.errors import FarmError, GuestError
from envfarm.farm.admission import Forecast, MemoryBudget
from envfarm.farm.backends.protocol import Backend, Capability, Machine, MachineSpec
from envfarm.farm.cpu_slots import CpuClaim, CpuSlots
from envfarm.farm.egress import egress
from envfarm.farm.link import Link
from envfarm.farm.pool import WarmPool
from envfarm.farm.provision import enter
from envfarm.farm.residence import Residence, Terms
from envfarm.farm.snapshot import Saved, Snapshot
from envfarm.farm.stopwatch import waiting_on_farm
from envfarm.farm.trees import put_workspace
from envfarm.farm.vm import VM

START_SECONDS = 180

_held: ContextVar[Residence | None] = ContextVar("the VM that this task holds", default=None)


class Fleet:
    def __init__(self, backend: Backend, budget: MemoryBudget, slots: CpuSlots, warm: int) -> None:
        self._backend = backend
        self._origin = backend.fingerprint
        self._can_freeze = Capability.MEMORY_SNAPSHOTS in backend.capabilities
        self._budget = budget
        self._slots = slots
        self._pool = WarmPool(warm, budget, self._clone)
        self._residences: set[Residence] = set()
        self._is_open = True

    async def close(self) -> None:
        self._is_open = False
        await self._pool.close()
        await asyncio.gather(*(residence.close() for residence in list(self._residences)))

    @asynccontextmanager
    async def boot(self, spec: MachineSpec) -> AsyncIterator[VM]:
        vm = await self._start(partial(self._backend.boot, spec), spec, Forecast())
        try:
            yield vm
        finally:
            await vm.link.residence.close()

    @asynccontextmanager
    async def restore(self, snapshot: Snapshot) -> AsyncIterator[VM]:
        async with AsyncExitStack() as stack:
            with waiting_on_farm(), _blaming(snapshot.saved.is_untrusted):
                vm = await self._spare(snapshot.saved) or await self._clone(snapshot.saved)
                stack.push_async_callback(self._end, vm)
                vm = await enter(snapshot.context, vm)
                vm.link.residence.may_park = snapshot.park
                # A fork keeps the user's numbers, whatever a policy does to /etc/passwd.
                vm.origin = replace(snapshot, context=vm.link.context)
                if snapshot.workspace:
                    await put_workspace(vm, snapshot.workspace)
                await stack.enter_async_context(egress(vm.link, snapshot.egress))
            self._pool.refill()
            # Never reset: the block may end in another task, and a closed VM counts as none.
            if not _holds_a_vm():
                _held.set(vm.link.residence)
            yield vm

    async def _end(self, vm: VM) -> None:
        with waiting_on_farm():
            await vm.link.residence.close()

    async def _spare(self, saved: Saved) -> VM | None:
        while vm := self._pool.take(saved):
            vm.link.residence.is_spare = False
            try:
                with suppress(FarmError, GuestError):
                    await vm.link.call("ping")
                    return vm
            except BaseException:
                await vm.link.residence.close()
                raise
        return None

    async def _clone(self, saved: Saved) -> VM:
        if saved.origin != self._origin:
            raise FarmError("the snapshot was made by another backend")
        if not saved.is_intact():
            raise FarmError(f"the cache of {saved.folder.path} is damaged; take the snapshot again")
        start = self._backend.boot if saved.reboots else self._backend.restore
        make = partial(start, saved.spec, saved.folder.path)
        vm = await self._start(make, saved.spec, saved.forecast, saved.is_untrusted)
        try:
            with _blaming(saved.is_untrusted):
                for step in saved.relaunch:
                    await step(vm)
        except BaseException:
            await vm.link.residence.close()
            raise
        return vm

    async def _start(
        self,
        make: Callable[[], Awaitable[Machine]],
        spec: MachineSpec,
        forecast: Forecast,
        is_untrusted: bool = False,
    ) -> VM:
        async def make_if_open() -> Machine:
            self._require_open()
            return await make()

        cpu = CpuClaim(self._slots, spec.cpus)
        residence = Residence(
            Terms(self._budget, cpu, forecast, self._can_freeze), self._residences.discard
        )
        self._residences.add(residence)
        with _blaming(is_untrusted):
            await residence.start(make_if_open, START_SECONDS, is_urgent=_holds_a_vm())
        if not self._is_open:
            await residence.close()
            self._require_open()
        return VM(Link(residence), spec, self._origin, self._backend.capabilities)

    def _require_open(self) -> None:
        if not self._is_open:
            raise FarmError("the farm is not open; use it in `async with`")


def _holds_a_vm() -> bool:
    """If it does, the VM that it asks for may be all that lets it give that one back."""
    return bool((held := _held.get()) and not held.line.lost)


@contextmanager
def _blaming(is_untrusted: bool) -> Iterator[None]:
    """Until a policy has acted on a machine, whatever goes wrong is the farm's fault."""
    try:
        yield
    except (GuestError, OSError) as error:
        if is_untrusted and isinstance(error, GuestError):
            raise
        raise FarmError(f"cannot start a VM: {error}") from error
