"""Picks the backend."""

import logging

from envfarm import plugins
from envfarm.errors import FarmError, InputError
from envfarm.farm.backends.protocol import Backend, Capability
from envfarm.farm.runtime import Runtime
from envfarm.inputs import suggest

_log = logging.getLogger(__name__)


def check_backend(name: str) -> None:
    if name not in (known := ["auto", *plugins.registered("backends")]):
        raise InputError(f"unknown backend '{name}'{suggest(name, known)}")


def can_fork(name: str) -> bool:
    if name == "auto":
        return True
    return Capability.MEMORY_SNAPSHOTS in plugins.load("backends", "backend", name).capabilities


async def open_backend(name: str, runtime: Runtime) -> Backend:
    """`auto` never takes `process`, which is not a VM."""
    if name == "auto":
        try:
            return await open_backend("firecracker", runtime)
        except FarmError as error:
            _log.debug("not using Firecracker: %s", error)
            return await open_backend("qemu", runtime)
    backend: Backend = plugins.load("backends", "backend", name)()
    await backend.prepare(runtime)
    return backend
