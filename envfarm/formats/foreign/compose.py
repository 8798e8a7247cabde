"""Reads a Docker Compose file that has one service."""

import os
import re
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from envfarm.errors import InputError
from envfarm.formats.foreign.container import Container
from envfarm.formats.foreign.folders import read_yaml
from envfarm.formats.foreign.keys import Cpus, Reference, Size, UserOrId, lacking
from envfarm.inputs import Strict, validate
from envfarm.task import Workdir

COMPOSE = "docker-compose.yaml"

_VARIABLE = re.compile(r"\$(?:(\$)|\{(\w+)[^${}]*\}|(\w+))")
# A VM is a whole machine, that nothing connects to and that has no name to go by.
_MOOT = {"container_name", "tty", "stdin_open", "init", "restart", "labels", "pull_policy"}
_MOOT |= {"ports", "expose", "privileged", "cap_add", "security_opt"}


def _as_argv(command: Any) -> Any:
    return shlex.split(command) if isinstance(command, str) else command


def _as_variables(given: Any) -> Any:
    if isinstance(given, list):
        pairs = (str(entry).partition("=") for entry in given)
        given = {name: value if equals else None for name, equals, value in pairs}
    if not isinstance(given, dict):
        return given
    if unset := [name for name, value in given.items() if value is None]:
        raise ValueError(f"envfarm does not pass the host's variables to a guest ({unset[0]})")
    return {name: str(v).lower() if type(v) is bool else str(v) for name, v in given.items()}


def _as_build(build: Any) -> Any:
    return {"context": build} if isinstance(build, str) else build


class _Build(Strict):
    context: str = "."
    dockerfile: str = "Dockerfile"


class _Amounts(Strict):
    devices: Annotated[Any, lacking("GPUs or other devices")] = None
    cpus: Cpus | None = None
    memory: Size | None = None


class _Resources(Strict):
    limits: _Amounts = _Amounts()
    reservations: _Amounts = _Amounts()


class _Deploy(Strict):
    resources: _Resources = _Resources()


class _Service(Strict):
    build: Annotated[_Build, BeforeValidator(_as_build)] | None = None
    image: Reference | None = None
    entrypoint: Annotated[list[str], BeforeValidator(_as_argv)] | None = None
    command: Annotated[list[str], BeforeValidator(_as_argv)] | None = None
    environment: Annotated[dict[str, str], BeforeValidator(_as_variables)] = Field(default={})
    working_dir: Workdir | None = None
    user: UserOrId | None = None
    cpus: Cpus | None = None
    mem_limit: Size | None = None
    deploy: _Deploy = _Deploy()
    platform: Literal["linux/amd64", "linux/x86_64"] | None = None
    network_mode: Literal["none"] | None = None
    volumes: list[Any] = Field(default_factory=list)


class _File(Strict):
    version: Any = None
    name: Any = None
    services: dict[str, dict[str, Any]]
    volumes: Annotated[Any, lacking("volumes")] = None
    networks: Annotated[Any, lacking("Compose networks")] = None


def read_compose(
    path: Path, folder: Path, variables: Mapping[str, str], mounts: Collection[str] = ()
) -> Container:
    """`variables` and `mounts` are those that the format's own harness provides."""
    return compose_container(read_yaml(path, folder), path, variables, mounts)


def compose_container(
    document: Any, path: Path, variables: Mapping[str, str], mounts: Collection[str] = ()
) -> Container:
    """`path` is named in errors, and build contexts start at its folder."""
    if isinstance(services := isinstance(document, dict) and document.get("services"), dict):
        _refuse_several(path, services)
    [(name, keys)] = validate(_File, document, path).services.items() or [("main", {})]
    place = f"{path}: services.{name}"
    keys = {key: value for key, value in keys.items() if key not in _MOOT}
    if unknown := sorted(keys.keys() - _Service.model_fields):
        raise InputError(f"{place}.{unknown[0]}: envfarm does not support this Compose key")
    keys = {key: _filled(value, variables, f"{place}.{key}") for key, value in keys.items()}
    service = validate(_Service, keys, place)
    if other := [volume for volume in service.volumes if str(volume) not in mounts]:
        raise InputError(f"{place}.volumes: envfarm does not support volumes (got {other[0]!r})")
    limits, least = service.deploy.resources.limits, service.deploy.resources.reservations
    return Container(
        dockerfile=_dockerfile(path.parent, service.build or _Build(), place),
        reference=None if service.build else service.image,
        env=service.environment,
        workdir=service.working_dir,
        user=service.user,
        entrypoint=service.entrypoint,
        command=service.command,
        cpus=service.cpus or limits.cpus or least.cpus,
        memory_mib=service.mem_limit or limits.memory or least.memory,
        is_offline=service.network_mode == "none",
    )


def service_names(path: Path, folder: Path) -> list[str]:
    document = read_yaml(path, folder)
    services = document.get("services") if isinstance(document, dict) else None
    return list(map(str, services)) if isinstance(services, dict) else []


def _refuse_several(path: Path, services: Collection[object]) -> None:
    if len(services) > 1:
        names = ", ".join(map(str, services))[:200]
        raise InputError(f"{path}: services: envfarm does not support several services ({names})")


def _dockerfile(base: Path, build: _Build, place: str) -> Path:
    context = base / build.context
    if os.path.normpath((context / build.dockerfile).parent) != os.path.normpath(context):
        raise InputError(f"{place}.build.dockerfile: should lie at the top of its context")
    if os.path.isabs(build.context) or "\0" in build.context + build.dockerfile:
        raise InputError(f"{place}.build.context: should be a path in the task's folder")
    return context / build.dockerfile


def _filled(value: Any, variables: Mapping[str, str], place: str, depth: int = 0) -> Any:
    def fill(match: re.Match[str]) -> str:
        if not match[1] and (match[2] or match[3]) not in variables:
            problem = "envfarm does not pass the host's variables to a guest"
            raise InputError(f"{place}: {problem} (got {match[0][:80]!r})")
        return match[1] or variables[match[2] or match[3]]

    if depth > 2:
        return value
    if isinstance(value, dict):
        return {key: _filled(item, variables, place, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, variables, place, depth + 1) for item in value]
    return _VARIABLE.sub(fill, value) if isinstance(value, str) else value
