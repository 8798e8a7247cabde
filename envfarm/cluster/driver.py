"""Makes this process a Ray driver, without letting Ray take its terminal or its signals."""

import asyncio
import logging
import os
import secrets
import shlex
import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants
from ray._private.authentication_test_utils import reset_auth_token_state
from ray._private.node import Node
from ray.exceptions import AuthenticationError
from ray.job_config import JobConfig

from envfarm.cluster.calls import within
from envfarm.cluster.private_ray import private_ray
from envfarm.errors import InputError

_log = logging.getLogger(__name__)

LOCAL = "local"
_KNOCK_SECONDS = 5
_STDERR = 2
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DRIVER_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # One try in place of twenty, for a port on which something else listens.
    "RAY_gcs_server_port_wait_time_s": "1",
    # Ray sets it for good.
    "PYTHONBREAKPOINT": "",
}
# Ray would use uvloop wherever it is installed, and the farm is made for asyncio's own loop.
_ACTOR_ENVIRONMENT = {"RAY_USE_UVLOOP": "0"}


@asynccontextmanager
async def driving(address: str) -> AsyncIterator[None]:
    if ray.is_initialized():
        raise InputError("cluster: this process is connected to Ray already; give the run its own")
    async with AsyncExitStack() as stack:
        stack.enter_context(_quiet())
        if address == LOCAL:
            stack.enter_context(_privately())
            address = await stack.enter_async_context(private_ray())
        else:
            await _knock(address)
        # In a thread, Ray also leaves the handler of SIGTERM alone.
        joining = asyncio.ensure_future(asyncio.to_thread(_join, address))
        stack.push_async_callback(_leave, joining)
        await asyncio.shield(joining)
        yield


async def _knock(address: str) -> None:
    """Ray takes 40 s or more to report any of these."""
    host, _, port = address.rpartition(":")
    try:
        async with asyncio.timeout(_KNOCK_SECONDS):
            reader, writer = await asyncio.open_connection(host.strip("[]"), int(port))
    except (OSError, UnicodeError):
        raise InputError(
            f"cluster.address: nothing answers at {address};"
            " give the address that `ray start --head` printed, or local"
        ) from None
    answer = b""
    with closing(writer), suppress(OSError):
        writer.write(_HTTP2_PREFACE)
        answer = await within(_KNOCK_SECONDS, reader.read(1))
    # Neither gRPC nor TLS answers in text, as Ray's dashboard does.
    if answer >= b" ":
        raise _not_a_head(address)
    if not any(process.info["name"] == "raylet" for process in psutil.process_iter(["name"])):
        raise InputError(
            "cluster.address: this machine is not a node of the cluster;"
            f" run on one that is, or join it with `ray start --address {address}`"
        )


def _join(address: str) -> None:
    with _environment({k: v for k, v in _DRIVER_ENVIRONMENT.items() if k not in os.environ}):
        try:
            ray.init(
                address,
                log_to_driver=False,
                configure_logging=False,
                runtime_env=_runtime_env(),
                # Else actors import from this process's working directory, if their node has one.
                job_config=JobConfig(_client_job=True),
            )
        except AuthenticationError:
            raise InputError(
                f"cluster.address: the cluster at {address} and this process do not agree on a"
                " token; set RAY_AUTH_MODE and RAY_AUTH_TOKEN as they are on its head"
            ) from None
        except ConnectionError as error:
            _log.debug("Ray: %s", error.__cause__)
            raise _not_a_head(address) from None
        except RuntimeError as error:
            raise InputError(f"cluster.address: {' '.join(str(error).split())}") from None


def _runtime_env() -> dict[str, Any]:
    """Ray gives Python's path to a shell unquoted, and with a space in it no worker ever starts."""
    settings: dict[str, Any] = {"env_vars": _ACTOR_ENVIRONMENT}
    # Only then, as it holds every node to this path.
    if (quoted := shlex.quote(sys.executable)) != sys.executable:
        settings["py_executable"] = quoted
    return settings


def _not_a_head(address: str) -> InputError:
    return InputError(
        f"cluster.address: what answers at {address} is not the head of a Ray cluster"
        " that this machine is a node of"
    )


async def _leave(joining: asyncio.Future[None]) -> None:
    with suppress(InputError):
        await joining
    await asyncio.to_thread(ray.shutdown)


@contextmanager
def _privately() -> Iterator[None]:
    """Whoever can talk to Ray can run code, and every user of a machine can reach its loopback."""
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    try:
        # The constant is what makes Ray take 127.0.0.1 at its word.
        with _environment(token), patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
            reset_auth_token_state()
            yield
    finally:
        reset_auth_token_state()


@contextmanager
def _quiet() -> Iterator[None]:
    """Whatever it is told, Ray prints a paragraph for each node or actor that dies."""

    def log(data: dict[str, Any], ignore_prefix: bool) -> None:
        _log.debug("Ray: %s", data["lines"])

    own = logging.getLogger("ray")
    with (
        patch("ray._private.worker.print_to_stdstream", log),
        patch.object(Node, "_init_gcs_client", _without_stderr()(Node._init_gcs_client)),
        # It would answer SIGTERM with a stack dump. Its variable was read on import.
        patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        patch.object(own, "handlers", []),
        patch.object(own, "propagate", False),
        patch.object(own, "level", logging.CRITICAL),
    ):
        own.setLevel(logging.CRITICAL)
        yield


@contextmanager
def _without_stderr() -> Iterator[None]:
    """Until Ray has reached its head, its C++ code has no log file and heeds no log level."""
    with open(os.dup(_STDERR), "wb") as real, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(real.fileno(), _STDERR)


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
