"""Holds the farm open for Inspect's tasks, and lends each sample a clone."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import anyio

from envfarm.adapters.inspect.config import EnvfarmConfig
from envfarm.adapters.inspect.sandbox import VmSandbox
from envfarm.adapters.inspect.sources import Source, machine_of, varies_by_sample
from envfarm.adapters.shared_farm import close_shared_farm, shared_farm
from envfarm.config import FarmConfig
from envfarm.errors import InputError
from envfarm.farm.farm import Farm


@dataclass
class _Run:
    starts: int = 0
    """Inspect starts each config once, and ends them all after its last task."""
    farms: set[FarmConfig] = field(default_factory=set)
    sandboxes: set[VmSandbox] = field(default_factory=set)


_runs: defaultdict[asyncio.AbstractEventLoop, _Run] = defaultdict(_Run)


async def start_task(source: Source) -> None:
    """Builds the snapshot, so that a fault in the config ends the task before any sample."""
    _runs[_loop()].starts += 1
    try:
        if not varies_by_sample(source):
            config = machine_of(source, {}).config
            farm = await _farm(config)
            print(f"envfarm: preparing {config.image} on {farm.description}", file=sys.stderr)
            await farm.snapshot(config.as_task())
    except BaseException:
        await end_task()
        raise


async def start_sample(source: Source, metadata: Mapping[str, object]) -> dict[str, VmSandbox]:
    config, name = machine_of(source, metadata)
    farm = await _farm(config)
    snapshot = await farm.snapshot(config.as_task())
    stack = AsyncExitStack()
    sandbox = VmSandbox(await stack.enter_async_context(farm.restore(snapshot)), stack)
    _runs[_loop()].sandboxes.add(sandbox)
    return {name: sandbox}


async def end_sample(sandbox: VmSandbox, interrupted: bool) -> None:
    _runs[_loop()].sandboxes.discard(sandbox)
    with anyio.CancelScope(shield=True):
        await sandbox.close()
    # A tool or a scorer may have caught it, and made a score of what the farm did.
    if sandbox.fault and not interrupted:
        raise sandbox.fault


async def end_task() -> None:
    """VMs cannot outlive this process, so they end here even with `--no-sandbox-cleanup`."""
    run = _runs[_loop()]
    run.starts -= 1
    if run.starts <= 0:
        del _runs[_loop()]
        with anyio.CancelScope(shield=True):
            try:
                await asyncio.gather(*(sandbox.close() for sandbox in run.sandboxes))
            finally:
                await asyncio.gather(*map(close_shared_farm, run.farms))


async def _farm(config: EnvfarmConfig) -> Farm:
    settings = FarmConfig(backend=config.backend, memory_mib=config.farm_memory_mib)
    _runs[_loop()].farms.add(settings)
    return await shared_farm(settings)


def _loop() -> asyncio.AbstractEventLoop:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise InputError("the envfarm sandbox needs asyncio; unset INSPECT_ASYNC_BACKEND") from None
