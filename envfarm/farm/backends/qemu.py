"""QEMU's `microvm` machine, on KVM if a boot probe passes, and emulated if not."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from envfarm import cache
from envfarm.farm import host
from envfarm.farm.architecture import architecture
from envfarm.farm.backends import sparse
from envfarm.farm.backends.child import Child
from envfarm.farm.backends.probe import why_not_kvm
from envfarm.farm.backends.protocol import Capability, MachineSpec
from envfarm.farm.backends.qemu_machine import QemuMachine
from envfarm.farm.runtime import Runtime
from envfarm.scratch import Scratch

_COMMON = (
    *("-nodefaults", "-no-user-config", "-display", "none"),
    *("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
    # A snapshot's device file has neither of the sections that a migration stream would.
    *("-global", "migration.send-configuration=off", "-M", "suppress-vmdesc=on"),
    *("-M", "mem-merge=off,dump-guest-core=off", "-global", "virtio-mmio.force-legacy=off"),
)
_DEVICES = (
    *("-action", "reboot=shutdown,shutdown=pause", "-M", "memory-backend=ram"),
    *("-device", "virtio-serial-device,max_ports=2", "-device", "virtserialport,chardev=agent"),
    *("-blockdev", "node-name=image,driver=file,read-only=on,locking=off,filename=image"),
    *("-device", "virtio-blk-device,drive=image,rerror=stop"),
)
# Only the used part of the translation buffer takes memory. One Python start overflows 32 MiB.
_TRANSLATOR = "tcg,tb-size=128"


class QemuBackend:
    capabilities = Capability.ISOLATION | Capability.MEMORY_SNAPSHOTS | Capability.USERS

    def __init__(self) -> None:
        self._program = ""
        self._version = ""
        self._why_not_kvm = ""
        self._empty_layers: dict[int, bytes] = {}

    async def prepare(self, runtime: Runtime) -> None:
        self._program = host.require(architecture().qemu_program, architecture().qemu_package)
        self._version = (await host.run([self._program, "-version"])).partition("\n")[0]
        self._why_not_kvm = await why_not_kvm(
            (self._version, self._arguments), partial(self._start_probe, runtime)
        )

    @property
    def description(self) -> str:
        how = f"emulated ({self._why_not_kvm})" if self._why_not_kvm else "on KVM"
        return f"QEMU microvm, {how}"

    @property
    def fingerprint(self) -> str:
        return cache.key(self._version, architecture().cpu_identity(), self._arguments, _DEVICES)

    @property
    def _arguments(self) -> tuple[str, ...]:
        emulated = ("-accel", _TRANSLATOR, "-cpu", architecture().qemu_emulated_cpu)
        cpu = emulated if self._why_not_kvm else ("-accel", "kvm", "-cpu", "host")
        return (self._program, "-M", architecture().qemu_machine, *cpu, *_COMMON)

    async def boot(self, spec: MachineSpec, saved: Path | None = None) -> QemuMachine:
        with self._new_machine(spec, await self._empty_layer(spec)) as (machine, folder):
            sparse.create(folder / "memory", spec.memory_mib)
            if saved:
                for layer in saved.glob("disk-*"):
                    (folder / layer.name).hardlink_to(layer)
            else:
                await sparse.create_disk(folder / "disk-0", spec.disk_mib)
            await machine.boot(self._kernel_options(spec.runtime))
        return machine

    async def restore(self, spec: MachineSpec, saved: Path) -> QemuMachine:
        with self._new_machine(spec, await self._empty_layer(spec)) as (machine, folder):
            for file in saved.glob("[!.]*"):
                (folder / file.name).hardlink_to(file)
            await machine.revive()
        return machine

    @contextmanager
    def _new_machine(self, spec: MachineSpec, layer: bytes) -> Iterator[tuple[QemuMachine, Path]]:
        # share=off maps the file copy-on-write.
        memory = f"memory-backend-file,id=ram,size={spec.memory_mib}M,share=off,mem-path=memory"
        sizes = ("-smp", str(spec.cpus), "-m", str(spec.memory_mib), "-object", memory)
        scratch = Scratch()
        try:
            (scratch.path / "image").symlink_to(spec.image.disk)
            (scratch.path / "disk").write_bytes(layer)
            yield QemuMachine([*self._arguments, *_DEVICES, *sizes], scratch), scratch.path
        except BaseException:
            scratch.remove()
            raise

    async def _empty_layer(self, spec: MachineSpec) -> bytes:
        if spec.disk_mib not in self._empty_layers:
            scratch = Scratch()
            file = scratch.path / "layer"
            create = [host.require("qemu-img"), "create", "-f", "qcow2", "-o", "cluster_size=16k"]
            await host.run([*create, str(file), f"{spec.disk_mib}M"])
            self._empty_layers[spec.disk_mib] = file.read_bytes()
            scratch.remove()
        return self._empty_layers[spec.disk_mib]

    def _kernel_options(self, runtime: Runtime) -> list[str]:
        table = architecture()
        arguments = [runtime.kernel_arguments, table.qemu_kernel_arguments]
        if self._why_not_kvm:
            arguments.append(table.emulated_kernel_arguments.format(khz=table.counter_khz()))
        return [
            *("-kernel", str(runtime.kernel), "-initrd", str(runtime.initramfs)),
            *("-append", " ".join(arguments), "-serial", "stdio"),
        ]

    async def _start_probe(self, runtime: Runtime, folder: Path) -> Child:
        argv = [*self._arguments, "-no-reboot", "-m", "256", *self._kernel_options(runtime)]
        return Child("QEMU", argv, folder)
