"""The host's programs: finding them, and running one to its end."""

import asyncio
import os
import shutil
import signal
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from envfarm.errors import FarmError
from envfarm.farm.architecture import architecture
from envfarm.processes import tethered

PACKAGES = {
    "qemu-img": "qemu-utils",
    "mke2fs": "e2fsprogs",
    "mmdebstrap": "mmdebstrap",
    "mksquashfs": "squashfs-tools",
    "setpriv": "util-linux",
    "fallocate": "util-linux",
}
"""Each program that the farm needs besides a VMM, and the Debian package that has it."""

_LEAST_FREE_BYTES = 4 << 20


def check_platform() -> None:
    architecture()


def find(program: str) -> str | None:
    return shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")


def require(program: str, package: str = "") -> str:
    if path := find(program):
        return path
    package = package or PACKAGES[program]
    raise FarmError(f"{program} is not installed; it is in the package {package}")


def require_disk_space(folder: Path, size: int = _LEAST_FREE_BYTES) -> None:
    disk = os.statvfs(folder)
    if (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize < size:
        raise FarmError(f"the host's disk is full, at {folder}")


async def run(
    argv: Sequence[str | Path], stdin: Path | None = None, stdout: Path | None = None
) -> str:
    """Runs a program and returns what it printed. Cancelling this ends the program."""
    with ExitStack() as files:
        log = files.enter_context(tempfile.TemporaryFile())
        process = await asyncio.create_subprocess_exec(
            # TERM and not KILL, so that a build can unmount and remove its scratch folder.
            *tethered([str(part) for part in argv], signal="TERM"),
            stdin=files.enter_context(open(stdin or os.devnull, "rb")),
            stdout=files.enter_context(stdout.open("wb")) if stdout else log,
            stderr=log,
            start_new_session=True,
        )
        await _wait_or_terminate(process)
        log.seek(0)
        output = log.read().decode(errors="replace")
    if process.returncode:
        lines = output.strip().splitlines() or [f"exit status {process.returncode}"]
        cause = next((line for line in lines if line.startswith("E: ")), lines[-1])
        raise FarmError(f"{Path(argv[0]).name} failed: {cause}")
    return output


async def _wait_or_terminate(process: asyncio.subprocess.Process) -> None:
    try:
        await process.wait()
    except asyncio.CancelledError:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        await process.wait()
        raise
