"""What VMs cost the host, read from the kernel and not from the farm's own accounts."""

import os
import re
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

GUARD_MIB = 15 << 10


def process_mib(pids: Iterable[int]) -> float:
    """Proportional set size and page tables."""
    kib = 0
    for pid in pids:
        with suppress(OSError):
            text = "".join(Path(f"/proc/{pid}/{n}").read_text() for n in ("smaps_rollup", "status"))
            kib += sum(map(int, re.findall(r"\n(?:Pss|SwapPss|VmPTE):\s*(\d+)", text)))
    return kib / 1024


def descendants() -> list[int]:
    return [child.pid for child in psutil.Process().children(recursive=True)]


class MemoryGuard:
    """Watches the host's available memory, and exits past the guard. No VM outlives that."""

    def __init__(self) -> None:
        self.peak_mib = 0
        self._before = psutil.virtual_memory().available
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._done.wait(0.5):
            used_mib = (self._before - psutil.virtual_memory().available) >> 20
            self.peak_mib = max(self.peak_mib, used_mib)
            if used_mib > GUARD_MIB:
                print(f"stopped at {used_mib} MiB, over the guard", file=sys.stderr, flush=True)
                os._exit(1)
