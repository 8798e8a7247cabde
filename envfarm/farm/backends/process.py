"""bubblewrap and an overlay on the same image: fast, for trusted work, and not a VM."""

from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

from envfarm import cache
from envfarm.errors import FarmError
from envfarm.farm import host
from envfarm.farm.backends import process_files
from envfarm.farm.backends.process_machine import ProcessMachine
from envfarm.farm.backends.protocol import Capability, MachineSpec
from envfarm.farm.runtime import Runtime
from envfarm.scratch import Scratch

_PACKAGES = {"bwrap": "bubblewrap", "unsquashfs": "squashfs-tools", "tar": "tar"}
# Each setting, and the value at which it forbids what a sandbox needs.
_SWITCHES = {
    "user.max_user_namespaces": "0",
    "kernel.unprivileged_userns_clone": "0",
    "kernel.apparmor_restrict_unprivileged_userns": "1",
}
_NEEDS = "it needs Linux 5.12, user namespaces, and ENVFARM_HOME on a disk that can hold an overlay"


class ProcessBackend:
    capabilities = Capability(0)
    description = "process (bubblewrap): not a VM, so for trusted work only"
    fingerprint = cache.key("process", process_files.FORMAT)

    def __init__(self) -> None:
        # An unpacked image is leased for as long as the image is.
        self._unpacked: WeakKeyDictionary[cache.Entry, cache.Entry] = WeakKeyDictionary()

    async def prepare(self, runtime: Runtime) -> None:
        """Starts a sandbox on an empty image, since only that tells whether one is allowed."""
        for program, package in _PACKAGES.items():
            host.require(program, package)
        try:
            await _probe(runtime)
        except (FarmError, OSError) as error:
            raise FarmError(f"the process backend cannot run here: {error}; {_advice()}") from None

    async def boot(self, spec: MachineSpec, saved: Path | None = None) -> ProcessMachine:
        return await ProcessMachine.start(spec.runtime, await self._image(spec), saved)

    async def restore(self, spec: MachineSpec, saved: Path) -> ProcessMachine:
        return await self.boot(spec, saved)

    async def _image(self, spec: MachineSpec) -> cache.Entry:
        if not ((entry := self._unpacked.get(spec.image.entry)) and entry.is_intact()):
            entry = self._unpacked[spec.image.entry] = await process_files.unpacked(spec.image)
        return entry


async def _probe(runtime: Runtime) -> None:
    image = Scratch()
    try:
        (image.path / process_files.ROOT / "etc").mkdir(parents=True)
        await (await ProcessMachine.start(runtime, image, None)).close()
    finally:
        image.remove()


def _advice() -> str:
    for name, forbidding in _SWITCHES.items():
        with suppress(OSError):
            if Path("/proc/sys", *name.split(".")).read_text().strip() == forbidding:
                return f"user namespaces are restricted by the sysctl {name}={forbidding}"
    return _NEEDS
