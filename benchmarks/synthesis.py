"""Makes 100 tasks from a third party's source distribution, and counts their snapshots.

python -m benchmarks.synthesis [--backend NAME] [--count N] [--keep DIR]
"""

import argparse
import asyncio
import hashlib
import io
import resource
import sys
import tarfile
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measure import ENVFARM, measure, verdict
from envfarm import Farm, Task
from envfarm.formats.task_folder import load_task_folder

RELEASE = "cachetools-5.5.2"
URL = (
    "https://files.pythonhosted.org/packages/6c/81/"
    f"3747dad6b14fa2cf53fcf10548cf5aea6913e96fab41a3c198676f8948a5/{RELEASE}.tar.gz"
)
SHA256 = "1a661caa9175d26759571b2e19580f9d6393969e5dfca11fdb1f947a23e640d4"
VALIDATED_AGAIN = 3


def download(folder: Path) -> Path:
    """Not with pip, which would run the project's build on this host."""
    with urllib.request.urlopen(URL, timeout=120) as response:
        data = response.read()
    if hashlib.sha256(data).hexdigest() != SHA256:
        sys.exit(f"{URL} does not have the pinned hash")
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        archive.extractall(folder, filter="data")
    return folder / RELEASE


async def count_snapshots(tasks: Sequence[Task], backend: str) -> int:
    """Each build of a snapshot has a random id."""
    async with Farm(backend) as farm:
        print(f"backend: {farm.description}")
        return len({(await farm.snapshot(task)).saved.build for task in tasks})


def run(folder: Path, backend: str, count: int) -> bool:
    repository, out, started = download(folder), folder / "tasks", time.time()
    if out.exists():
        sys.exit(f"{out} is left from an earlier run, so the times would be wrong")
    command = (*ENVFARM, "task", "synth", repository, "-o", out, "--count", count)
    took = measure([*command, "--backend", backend])
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    written = sorted((file.stat().st_mtime, file.parent) for file in out.glob("*/task.toml"))
    tasks = [load_task_folder(path) for _, path in written]
    snapshots = asyncio.run(count_snapshots(tasks, backend))
    functions = {tag for task in tasks for tag in task.tags if tag.startswith("function:")}
    print(f"{RELEASE}: {len(tasks)} valid tasks in {len(functions)} functions")
    print(f"first task: {written[0][0] - started:.0f} s; all: {took.seconds:.0f} s")
    print(f"CPU: {usage.ru_utime + usage.ru_stime:.0f} s; peak memory: {took.peak_mib:.0f} MiB")
    claims = [
        verdict(f"{len(tasks)} tasks, of {count} asked for", len(tasks) >= count),
        verdict(f"snapshots that they start from: {snapshots}", snapshots == 1),
    ]
    sample = written[:: -max(1, len(written) // VALIDATED_AGAIN)][:VALIDATED_AGAIN]
    for _, path in sample:
        measure([*ENVFARM, "task", "validate", path, "--backend", backend])
    print(f"{len(sample)} of them passed `envfarm task validate` as they were saved")
    return all(claims)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the tasks here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not run(options.keep or Path(folder), options.backend, options.count))


if __name__ == "__main__":
    main()
