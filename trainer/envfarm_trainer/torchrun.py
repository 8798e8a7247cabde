"""Starts the ranks with torchrun, and gives each a Unix socket to the parent.

Requests come down these sockets and not through a collective, so an idle rank sleeps for as long
as it must. All meet in a private folder: torch's TCP store would listen on every interface.
"""

import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_FOLDER = "ENVFARM_RANKS_FOLDER"
LISTENER = "ENVFARM_RANKS_LISTENER"


def command(worker: list[str], ranks: int, folder: Path) -> list[str]:
    return [
        *(sys.executable, "-P", "-m", "torch.distributed.run"),
        *("--nnodes=1", f"--nproc-per-node={ranks}", "--max-restarts=0", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/agent"),
        f"--log-dir={folder}",
        # Each rank has a session of its own, so killing torchrun's would not end it.
        *("--no-python", "setpriv", "--pdeathsig", "KILL", *worker),
    ]


def environment(ranks: int, folder: Path) -> dict[str, str]:
    cores = max(1, len(os.sched_getaffinity(0)) // ranks)
    return {
        _FOLDER: str(folder),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(cores)),
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def exit_status(summary: str, rank: int) -> int | None:
    """From what torchrun prints as it ends."""
    found = re.search(rf"\(local_rank: {rank}\)\s+exitcode\s*: (-?\d+)", summary)
    return int(found[1]) if found else None


def log(folder: Path, rank: int) -> Path:
    return folder / f"{rank}.log"


@contextmanager
def address(folder: Path) -> Iterator[str]:
    """Of the parent's socket. The folder's own path may be too long for one."""
    descriptor = os.open(folder, os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)


def connect() -> None:
    """In a rank, makes the parent its standard input and output. In any other process, nothing."""
    if _FOLDER not in os.environ:
        return
    folder, rank = Path(os.environ[_FOLDER]), int(os.environ["RANK"])
    with log(folder, rank).open("wb") as file:
        os.dup2(file.fileno(), 2)
    with socket.socket(socket.AF_UNIX) as parent, address(folder) as path:
        parent.connect(path)
        parent.sendall(b"%d\n" % rank)
        os.dup2(parent.fileno(), 0)
        os.dup2(parent.fileno(), 1)


def meeting_place() -> Path | None:
    """None for ranks that a cluster has placed. They share no folder, and meet at `LISTENER`."""
    return Path(os.environ[_FOLDER], "ranks") if _FOLDER in os.environ else None
