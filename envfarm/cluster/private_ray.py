"""`cluster.address = "local"`: a Ray of one node, in a process that ends with its parent."""

import asyncio
import os
import signal
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psutil

from envfarm.errors import FarmError

_ADDRESS = "address: "
# Only values that are too large for a message pass through it, and Ray spills what does not fit.
_OBJECT_STORE_BYTES = 512 << 20
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this is the switch that keeps every socket on loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Else an idle Python process starts for each CPU.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    # The farm has its own memory budget, and Ray would kill it for what other programs use.
    "RAY_memory_monitor_refresh_ms": "0",
}


@asynccontextmanager
async def private_ray() -> AsyncIterator[str]:
    """Its address."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", __name__),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=os.environ | _ENVIRONMENT,
        # Ctrl-C is for the controller, which needs Ray while it winds down.
        start_new_session=True,
    )
    assert process.stdin and process.stdout
    try:
        said = "it said nothing"
        while line := await process.stdout.readline():
            said = line.decode(errors="replace").strip() or said
            if said.startswith(_ADDRESS):
                break
        else:
            raise FarmError(f"Ray did not start: {said}")
        yield said.removeprefix(_ADDRESS)
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        await process.communicate(b"")


def leave_out_the_dashboard() -> None:
    """Ray has no switch for this.

    With `include_dashboard=False` and usage statistics off, a head still starts the dashboard's
    process, only to run the module that probes three clouds' metadata addresses.
    """
    from ray._private.node import Node

    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]


def _serve() -> None:
    import ray

    leave_out_the_dashboard()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # Not in the cache: the path of a socket in it may have only 107 bytes.
    with suppress(SystemExit), tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder:
        try:
            ray.init(
                "local",
                include_dashboard=False,
                log_to_driver=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                _temp_dir=folder,
            )
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())
            print(f"{_ADDRESS}{ray.get_runtime_context().gcs_address}", flush=True)
            # The pipe closes however the parent ends.
            sys.stdin.read()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            _kill_descendants()
    # Ray's exit handlers would take seconds, and make the folder again.
    os._exit(0)


def _kill_descendants() -> None:
    """`ray.shutdown` leaves actors to notice for themselves."""
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(descendants, timeout=2)


if __name__ == "__main__":
    _serve()
