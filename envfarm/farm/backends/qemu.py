"""QEMU's `microvm` machine, on KVM if a boot probe passes, and emulated if not."""

import asyncio
import logging
import os
import platform
from pathlib import Path

from envfarm import cache
from envfarm.errors import FarmError
from envfarm.farm import host
from envfarm.farm.backends import x86
from envfarm.farm.backends.protocol import MachineSpec, SavedState
from envfarm.farm.backends.qemu_machine import QemuMachine, option_value
from envfarm.farm.runtime import Runtime
from envfarm.guest.protocol import STARTED

_log = logging.getLogger(__name__)

_PROBE_SECONDS = 10
_KVM = ("-accel", "kvm", "-cpu", "host")
_EMULATED = (
    # Only the used part of the translation buffer takes memory. One Python start overflows 32 MiB.
    *("-accel", "tcg,tb-size=128"),
    # x86-64-v2, which today's wheels assume. Without `arat` an idle guest keeps its timer ticking.
    *("-cpu", "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+arat"),
)
_COMMON = (
    *("-nodefaults", "-no-user-config", "-display", "none"),
    *("-action", "reboot=shutdown,shutdown=pause"),
    *("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
    # A snapshot's device file has neither of the sections that a migration stream would.
    *("-global", "migration.send-configuration=off", "-M", "suppress-vmdesc=on"),
    *("-M", "microvm,x-option-roms=off,mem-merge=off,dump-guest-core=off"),
    *("-global", "virtio-mmio.force-legacy=off"),
    *("-device", "virtio-serial-device,max_ports=2", "-device", "virtserialport,chardev=agent"),
)
_KERNEL_ARGUMENTS = (
    # The VM is the only boundary, so defences between processes inside it buy nothing.
    "console=ttyS0 quiet panic=-1 reboot=t nowatchdog mitigations=off init_on_alloc=0"
    " transparent_hugepage=never cryptomgr.notests"
    # At fixed addresses, a program that runs again reuses its translated code.
    " norandmaps"
    # The agent starts before the kernel has any entropy.
    " PYTHONHASHSEED=0"
)


class QemuBackend:
    def __init__(self) -> None:
        self._program = ""
        self._version = ""
        self._counter_khz = 0
        self._why_not_kvm = ""

    async def prepare(self, runtime: Runtime) -> None:
        self._program = host.require("qemu-system-x86_64")
        self._version = (await host.run([self._program, "-version"])).partition("\n")[0]
        self._counter_khz = x86.timestamp_counter_khz()
        if not os.access("/dev/kvm", os.R_OK | os.W_OK):
            self._why_not_kvm = "no access to /dev/kvm"
            return
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        key = cache.key(self._version, platform.release(), boot_id, _COMMON, _KERNEL_ARGUMENTS)
        probe = await cache.entry("probes", key, lambda folder: self._probe(runtime, folder))
        self._why_not_kvm = (probe / "failure").read_text()

    @property
    def description(self) -> str:
        how = f"emulated ({self._why_not_kvm})" if self._why_not_kvm else "on KVM"
        return f"QEMU microvm, {how}"

    @property
    def fingerprint(self) -> str:
        rate = round(self._counter_khz, -4)
        settings = (self._accelerator, _COMMON, _KERNEL_ARGUMENTS)
        return cache.key(self._version, x86.cpu_identity(), rate, settings)

    @property
    def _accelerator(self) -> tuple[str, ...]:
        return _EMULATED if self._why_not_kvm else _KVM

    async def boot(self, spec: MachineSpec) -> QemuMachine:
        arguments = _KERNEL_ARGUMENTS
        if self._why_not_kvm:
            # Calibrating the clock under emulation sometimes hangs.
            arguments += f" tsc_early_khz={self._counter_khz} tsc=reliable no_timer_check"
        argv = [
            *self._arguments(spec),
            *("-kernel", str(spec.runtime.kernel), "-initrd", str(spec.runtime.initramfs)),
            *("-append", arguments, "-serial", "stdio"),
        ]
        return await QemuMachine.start(argv, spec.memory_mib)

    async def restore(self, spec: MachineSpec, state: SavedState) -> QemuMachine:
        # share=off maps the file copy-on-write.
        memory = f"size={spec.memory_mib}M,share=off,mem-path={option_value(state.memory)}"
        with state.devices.open("rb") as devices:
            argv = [
                *self._arguments(spec),
                *("-object", f"memory-backend-file,id=ram,{memory}", "-M", "memory-backend=ram"),
                *("-serial", "null", "-incoming", f"fd:{devices.fileno()}"),
            ]
            return await QemuMachine.start(argv, spec.memory_mib, pass_fds=[devices.fileno()])

    def _arguments(self, spec: MachineSpec) -> list[str]:
        argv = [self._program, *self._accelerator, *_COMMON, "-m", str(spec.memory_mib)]
        if spec.disk:
            disk = f"driver=file,read-only=on,locking=off,filename={option_value(spec.disk)}"
            argv += ["-blockdev", f"node-name=root,{disk}"]
            argv += ["-device", "virtio-blk-device,drive=root"]
        return argv

    async def _probe(self, runtime: Runtime, folder: Path) -> None:
        """/dev/kvm can open on a host where no guest ever boots. Only a boot tells."""
        _log.info("checking whether KVM can boot a guest")
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                await self._boot_to_agent(MachineSpec(runtime, disk=None, memory_mib=256))
            failure = ""
        except (FarmError, TimeoutError) as error:
            _log.debug("the KVM probe failed: %r", error)
            failure = "KVM cannot boot a guest here"
        (folder / "failure").write_text(failure)

    async def _boot_to_agent(self, spec: MachineSpec) -> None:
        machine = await self.boot(spec)
        try:
            while STARTED not in machine.output():
                if (status := await machine.status()) != "running":
                    raise FarmError(f"the guest is in the state {status}")
                await asyncio.sleep(0.05)
        finally:
            await machine.close()
