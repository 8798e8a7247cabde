"""What the cluster's store costs: `python -m benchmarks.depot`. It uses a folder, and no Ray."""

import asyncio
import os
import pickle
import random
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

from benchmarks.measure import verdict
from envfarm import Farm, Task
from envfarm.cluster.depot import Depot, DepotAddress, bundle
from envfarm.cluster.depot.store import Store
from envfarm.config import RunConfig

MIB = 1 << 20
TASKS = 100_000


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def mib_on_disk(folder: Path) -> float:
    return sum(path.stat().st_blocks for path in folder.rglob("*")) * 512 / MIB


async def round_trip(folder: Path) -> tuple[float, float, float]:
    """CPU seconds, and MiB in the store and in the copy."""
    with tempfile.TemporaryDirectory() as stored, tempfile.TemporaryDirectory() as copy:
        store, began = Store(stored), cpu_seconds()
        await bundle.download(store, "x", await bundle.upload(store, "x", folder), Path(copy))
        return cpu_seconds() - began, mib_on_disk(Path(stored)), mib_on_disk(Path(copy))


def with_standard_tools(folder: Path) -> float:
    """The same work: pack, hash, hash again and unpack."""
    script = 'tar -cS -C "$0" . | zstd -1 >x; sha256sum x x; mkdir y; zstd -d <x | tar -x -C y'
    with tempfile.TemporaryDirectory() as work:
        began = cpu_seconds()
        command = ["bash", "-eo", "pipefail", "-c", script, str(folder)]
        subprocess.run(command, cwd=work, check=True, stdout=subprocess.DEVNULL)
        return cpu_seconds() - began


def peak_mib(size_mib: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "noise").open("wb") as file:
            file.writelines(random.Random(n).randbytes(MIB) for n in range(size_mib))
        asyncio.run(round_trip(Path(folder)))
    # `ru_maxrss` would start from the parent's.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


async def transfers() -> bool:
    async with Farm() as farm:
        saved = (await farm.snapshot("python")).saved
    folders = {"image": saved.spec.image.entry.path, "snapshot": saved.folder.path}
    ratios = []
    for name, folder in folders.items():
        seconds, stored, copied = await round_trip(folder)
        ratios.append(seconds / with_standard_tools(folder))
        print(
            f"{name}: {mib_on_disk(folder):.0f} MiB on disk, {stored:.0f} stored, {copied:.0f}"
            f" copied; {seconds:.2f} CPU seconds there and back, {ratios[-1]:.2f} of tar and zstd"
        )
    return verdict("a transfer takes under 1.5 times the CPU of tar and zstd", max(ratios) < 1.5)


def peaks(label: str) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        small, large = fresh.map(peak_mib, (200, 2000))
    print(f"{label}: {small:.0f} MiB for a file of 200 MiB, {large:.0f} for one of 2,000")
    return small, large


def memory() -> bool:
    peaks("peak memory")
    # By default glibc keeps some freed parts in each thread's arena, and how many is chance.
    with patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_=str(MIB)):
        small, large = peaks("without freed memory that glibc keeps")
    return verdict("ten times the size uses under 1.25 times the memory", large < 1.25 * small)


async def tasks() -> bool:
    address = DepotAddress("benchmark", "", "", "", None, False, 60)
    depot = Depot(RunConfig.model_validate({"tasks": "-", "policy": "noop"}), address, Store(""))
    making = sending = 0.0
    for number in range(TASKS):
        began = time.process_time()
        files = {"calc.py": f"answer = {number}\n"}
        task = Task(name="t", instruction="Fix it.", workspace=files, graders=[{"type": "diff"}])
        pickle.dumps(task)
        made = time.process_time()
        size = len(pickle.dumps(await depot.send_task(task)))
        making, sending = making + made - began, sending + time.process_time() - made
    print(
        f"{TASKS:,} tasks: {sending / TASKS * 1e6:.0f} µs each to send, {sending / making:.2f} of"
        f" making and pickling one; {size - len(pickle.dumps(task))} bytes more than the task"
    )
    return verdict("sending a task costs under twice what making it does", sending < 2 * making)


if __name__ == "__main__":
    sys.exit(not all([asyncio.run(transfers()), memory(), asyncio.run(tasks())]))
