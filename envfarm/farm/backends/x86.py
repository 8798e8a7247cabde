"""Facts about the host's x86-64 processor that a snapshot depends on."""

import ctypes
import mmap
import time
from pathlib import Path

# rdtsc; shl rdx, 32; or rax, rdx; ret
_READ_TIMESTAMP_COUNTER = bytes.fromhex("0f31 48c1e220 4809d0 c3")


def cpu_identity() -> list[str]:
    first_cpu = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return [line for line in first_cpu.splitlines() if line.startswith(("model", "flags"))]


def timestamp_counter_khz() -> int:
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
