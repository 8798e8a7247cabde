"""All that is particular to a processor architecture. Another one is another row."""

import ctypes
import mmap
import platform
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import lz4.block

from envfarm.errors import FarmError

# rdtsc; shl rdx, 32; or rax, rdx; ret
_READ_TIMESTAMP_COUNTER = bytes.fromhex("0f31 48c1e220 4809d0 c3")
_LZ4_LEGACY_MAGIC = bytes.fromhex("02214c18")
_LZ4_LEGACY_BLOCK_BYTES = 8 << 20


@dataclass(frozen=True)
class Architecture:
    kernel_package: str
    loader: str
    library_folder: str
    console: str
    identity_fields: tuple[str, ...]
    """The lines of /proc/cpuinfo that a snapshot depends on."""
    counter_khz: Callable[[], int]
    qemu_program: str
    qemu_package: str
    qemu_machine: str
    qemu_emulated_cpu: str
    qemu_kernel_arguments: str
    emulated_kernel_arguments: str
    firecracker_kernel_arguments: str
    unpack_kernel: Callable[[bytes], bytes]
    """Turns the package's vmlinuz into what Firecracker boots."""

    def cpu_identity(self) -> list[object]:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        fields = [line for line in lines if line.startswith(self.identity_fields)]
        return [*fields, round(self.counter_khz(), -4)]


@cache
def _x86_counter_khz() -> int:
    """The rate of an emulated guest's clock. Measured, since Linux does not tell plain users."""
    protection = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, protection) as code:
        code.write(_READ_TIMESTAMP_COUNTER)
        read = ctypes.CFUNCTYPE(ctypes.c_uint64)(ctypes.addressof(ctypes.c_char.from_buffer(code)))

        def reading() -> tuple[int, int, int]:
            before, ticks, after = time.monotonic_ns(), read(), time.monotonic_ns()
            return after - before, ticks, before

        # The quickest of several readings is one that the scheduler did not interrupt.
        _, first_ticks, first_ns = min(reading() for _ in range(20))
        time.sleep(0.02)
        _, last_ticks, last_ns = min(reading() for _ in range(20))
    return (last_ticks - first_ticks) * 1_000_000 // (last_ns - first_ns)


def _x86_unpack_kernel(image: bytes) -> bytes:
    """The ELF file inside a bzImage, which the boot protocol's header points to."""
    try:
        setup_sectors, offset, length = struct.unpack_from("<B86xII", image, 0x1F1)
        start = (setup_sectors + 1) * 512 + offset
        # The unpacked size follows the payload.
        return _unpack_lz4(image[start : start + length - 4])
    except (struct.error, ValueError, lz4.block.LZ4BlockError) as error:
        raise FarmError(f"cannot unpack the guest kernel: {error}") from None


def _unpack_lz4(frame: bytes) -> bytes:
    """The kernel uses the legacy frame, which the library cannot read."""
    if not frame.startswith(_LZ4_LEGACY_MAGIC):
        raise ValueError("it is not packed with LZ4")
    blocks, end = [], len(_LZ4_LEGACY_MAGIC)
    while (start := end + 4) < len(frame):
        end = start + int.from_bytes(frame[end:start], "little")
        blocks.append(lz4.block.decompress(frame[start:end], _LZ4_LEGACY_BLOCK_BYTES))
    return b"".join(blocks)


_TABLE = {
    "x86_64": Architecture(
        kernel_package="linux-image-cloud-amd64",
        loader="lib64/ld-linux-x86-64.so.2",
        library_folder="lib/x86_64-linux-gnu",
        console="ttyS0",
        identity_fields=("model", "flags"),
        counter_khz=_x86_counter_khz,
        qemu_program="qemu-system-x86_64",
        qemu_package="qemu-system-x86",
        qemu_machine="microvm,x-option-roms=off",
        # x86-64-v2, which today's wheels assume. Without `arat` an idle guest's timer ticks on.
        qemu_emulated_cpu="qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+arat",
        qemu_kernel_arguments="reboot=t",
        # Calibrating the clock under emulation sometimes hangs.
        emulated_kernel_arguments="tsc_early_khz={khz} tsc=reliable no_timer_check",
        firecracker_kernel_arguments="reboot=k pci=off",
        unpack_kernel=_x86_unpack_kernel,
    ),
}


def architecture() -> Architecture:
    if platform.system() != "Linux" or platform.machine() not in _TABLE:
        found = f"{platform.system()} {platform.machine()}"
        raise FarmError(f"VMs need a Linux {' or '.join(_TABLE)} host, and this one is {found}")
    return _TABLE[platform.machine()]
