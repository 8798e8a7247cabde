"""/dev/kvm can open on a host where no guest ever boots. Only a boot tells."""

import asyncio
import logging
import os
import platform
from collections.abc import Awaitable, Callable
from pathlib import Path

from envfarm import cache
from envfarm.errors import FarmError
from envfarm.farm.backends.child import Child
from envfarm.guest.protocol import STARTED

_log = logging.getLogger(__name__)

PROBE_SECONDS = 10


async def why_not_kvm(vmm: object, start: Callable[[Path], Awaitable[Child]]) -> str:
    """Empty if the agent starts. Cached until the host reboots.

    `start` boots the runtime with no disk, in the given folder, and with the console as output.
    """
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return "no access to /dev/kvm"

    async def probe(folder: Path) -> None:
        _log.info("checking whether KVM can boot a guest")
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                await _await_agent(await start(folder))
            failure = ""
        except (FarmError, TimeoutError) as error:
            _log.debug("the KVM probe failed: %r", error)
            failure = "KVM cannot boot a guest here"
        (folder / "failure").write_text(failure)

    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    entry = await cache.entry("probes", cache.key(vmm, platform.release(), boot_id), probe)
    return (entry.path / "failure").read_text()


async def _await_agent(child: Child) -> None:
    try:
        while STARTED not in child.output():
            if child.exited.done() or "KVM internal error" in child.output():
                raise FarmError(await child.describe_failure())
            await asyncio.sleep(0.05)
    finally:
        await child.end()
