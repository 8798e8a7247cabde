"""Firecracker, on KVM. Under root, each VMM runs in the jailer."""

import asyncio
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from envfarm import cache
from envfarm.errors import FarmError
from envfarm.farm import host
from envfarm.farm.architecture import architecture
from envfarm.farm.backends import sparse
from envfarm.farm.backends.child import Child
from envfarm.farm.backends.firecracker_jail import Jail, Programs
from envfarm.farm.backends.firecracker_machine import FirecrackerMachine
from envfarm.farm.backends.firecracker_process import VSOCK
from envfarm.farm.backends.probe import why_not_kvm
from envfarm.farm.backends.protocol import Capability, MachineSpec
from envfarm.farm.images import file_digest
from envfarm.farm.runtime import Runtime
from envfarm.scratch import Scratch

VARIABLE = "ENVFARM_FIRECRACKER"

_PROBE_MIB = 256
# A snapshot records these paths. They are relative, so each clone finds its own files.
_DEVICES = {
    "drives": [
        {"drive_id": name, "path_on_host": name, "is_read_only": shared, "is_root_device": False}
        for name, shared in (("image", True), ("disk", False))
    ],
    "vsock": {"guest_cid": 3, "uds_path": VSOCK},
}


class FirecrackerBackend:
    capabilities = Capability.ISOLATION | Capability.MEMORY_SNAPSHOTS | Capability.USERS

    def __init__(self) -> None:
        self._programs = Programs("", None)
        self._version = ""

    async def prepare(self, runtime: Runtime) -> None:
        self._programs = _find_programs()
        self._version = (await host.run([self._programs.firecracker, "--version"])).split("\n")[0]
        probe = partial(self._start_probe, runtime)
        if reason := await why_not_kvm((self._version, self._programs), probe):
            raise FarmError(f"Firecracker cannot be used: {reason}")

    @property
    def description(self) -> str:
        return f"{self._version}, on KVM, {'jailed' if self._programs.jailer else 'not jailed'}"

    @property
    def fingerprint(self) -> str:
        table = architecture()
        return cache.key(
            self._version, table.cpu_identity(), table.firecracker_kernel_arguments, _DEVICES
        )

    async def boot(self, spec: MachineSpec, saved: Path | None = None) -> FirecrackerMachine:
        kernel = await _unpacked_kernel(spec.runtime)
        config = _config(spec.runtime, spec.cpus, spec.memory_mib) | _DEVICES
        with self._new_machine(spec) as (machine, folder):
            sparse.create(folder / "memory", spec.memory_mib)
            if saved:
                await machine.copy_disk(saved)
            else:
                await sparse.create_disk(folder / "disk", spec.disk_mib)
            await machine.boot(config, [kernel.path / "kernel", spec.runtime.initramfs])
        return machine

    async def restore(self, spec: MachineSpec, saved: Path) -> FirecrackerMachine:
        with self._new_machine(spec) as (machine, _):
            await machine.restore(saved)
        return machine

    @contextmanager
    def _new_machine(self, spec: MachineSpec) -> Iterator[tuple[FirecrackerMachine, Path]]:
        scratch = Scratch()
        try:
            (scratch.path / "image").hardlink_to(spec.image.disk)
            yield FirecrackerMachine(self._programs, scratch), scratch.path
        except BaseException:
            scratch.remove()
            raise

    async def _start_probe(self, runtime: Runtime, folder: Path) -> Child:
        """It runs in scratch space, since `folder` is kept in the cache."""
        kernel, scratch = await _unpacked_kernel(runtime), Scratch()
        jail = Jail(self._programs, scratch.path)
        jail.show(kernel.path / "kernel", runtime.initramfs)
        child = jail.start(_config(runtime, 1, _PROBE_MIB))
        child.exited.add_done_callback(lambda _: scratch.remove())
        return child


def _find_programs() -> Programs:
    if not (found := shutil.which(chosen := os.environ.get(VARIABLE) or "firecracker")):
        if os.environ.get(VARIABLE):
            raise FarmError(f"{VARIABLE}: {chosen} is not a program")
        raise FarmError(f"firecracker is not installed; put it on PATH, or name it in {VARIABLE}")
    firecracker = Path(found).resolve()
    if os.geteuid():
        return Programs(str(firecracker), None)
    # A release names the pair firecracker-VERSION-ARCH and jailer-VERSION-ARCH.
    beside = firecracker.with_name("jailer" + firecracker.name.partition("firecracker")[2])
    if not (jailer := shutil.which(beside) or shutil.which("jailer")):
        raise FarmError(f"root runs Firecracker in its jailer, which is not at {beside} or on PATH")
    host.require("unshare", "util-linux")
    return Programs(str(firecracker), os.path.abspath(jailer))


def _config(runtime: Runtime, cpus: int, memory_mib: int) -> dict[str, object]:
    arguments = (runtime.kernel_arguments, architecture().firecracker_kernel_arguments)
    return {
        "boot-source": {
            "kernel_image_path": "kernel",
            "initrd_path": runtime.initramfs.name,
            "boot_args": " ".join(arguments),
        },
        "machine-config": {
            "vcpu_count": cpus,
            "mem_size_mib": memory_mib,
            "track_dirty_pages": True,
        },
        "drives": [],
    }


async def _unpacked_kernel(runtime: Runtime) -> cache.Entry:
    def unpack(folder: Path) -> None:
        (folder / "kernel").write_bytes(architecture().unpack_kernel(runtime.kernel.read_bytes()))

    key = cache.key("unpacked", await asyncio.to_thread(file_digest, runtime.kernel))
    return await cache.entry("kernels", key, lambda folder: asyncio.to_thread(unpack, folder))
