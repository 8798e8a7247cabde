"""Turns each thing that Inspect may pass as a sandbox's config into an `EnvfarmConfig`."""

import logging
import os
import shlex
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from envfarm.adapters.inspect.config import EnvfarmConfig
from envfarm.errors import InputError
from envfarm.formats.foreign.compose import compose_container
from envfarm.formats.foreign.container import IDLE, Container
from envfarm.formats.foreign.folders import read_yaml
from envfarm.image_names import ImageKind, anchored, kind_of
from envfarm.inputs import read_text, read_toml, validate
from envfarm.network_rules import EVERYWHERE

_log = logging.getLogger(__name__)

Source = BaseModel | str | None

_EXTENSION = "x-envfarm"
_METADATA = "SAMPLE_METADATA_"
# The files are the user's own, and may refer to any other.
_ROOT = Path("/")


class Machine(NamedTuple):
    config: EnvfarmConfig
    name: str = "default"
    """By which `sandbox(name)` and a sample's files know it."""


def machine_of(source: Source, metadata: Mapping[str, object]) -> Machine:
    if isinstance(source, EnvfarmConfig):
        return Machine(source)
    if isinstance(source, BaseModel):
        document = source.model_dump(by_alias=True, exclude_none=True)
        return _from_compose(document, Path(type(source).__name__).absolute(), {})
    if source is None:
        return Machine(EnvfarmConfig())
    path = Path(source).absolute()
    if _is_compose(source):
        return _from_compose(read_yaml(path, _ROOT), path, metadata)
    if source.endswith("envfarm.toml"):
        return Machine(_config({}, read_toml(path), path, path.parent))
    if kind_of(source) is ImageKind.DOCKERFILE:
        fields = _fields(Container(dockerfile=path, command=IDLE, is_offline=True))
        return Machine(_config(fields, {}, path, path.parent))
    return Machine(_config({}, {"image": source}, "the sandbox's config", Path()))


def varies_by_sample(source: Source) -> bool:
    return isinstance(source, str) and _is_compose(source) and _METADATA in read_text(Path(source))


def _is_compose(source: str) -> bool:
    return source.lower().endswith((".yaml", ".yml"))


def _config(fields: dict[str, Any], given: object, place: object, folder: Path) -> EnvfarmConfig:
    """What was `given` in envfarm's own terms wins."""
    own = validate(EnvfarmConfig, given, place).model_dump(exclude_unset=True)
    if "image" in own:
        own["image"] = anchored(own["image"], folder)
    own["env"] = fields.get("env", {}) | own.get("env", {})
    own["services"] = [*fields.get("services", ()), *own.get("services", ())]
    return validate(EnvfarmConfig, fields | own, place)


def _fields(container: Container) -> dict[str, Any]:
    fields = container.task_fields(_ROOT)
    network = [] if container.is_offline else [EVERYWHERE]
    return fields | {"image": anchored(fields["image"], _ROOT), "network": network}


def _from_compose(document: Any, path: Path, metadata: Mapping[str, object]) -> Machine:
    services = document.get("services") if isinstance(document, dict) else None
    if not (services and isinstance(services, dict)):
        raise InputError(f"{path}: services: should be a table with one service")
    plain = {name: _plain_service(keys, path.parent) for name, keys in services.items()}
    variables = {_METADATA + k.replace(" ", "_").upper(): str(v) for k, v in metadata.items()}
    container = compose_container(_unextended(document) | {"services": plain}, path, variables)
    [(name, keys)] = services.items()
    container = replace(
        container,
        # A Dockerfile that lies beside the file need not be the image's.
        dockerfile=None if container.reference else container.dockerfile,
        ready=_health_command(keys.get("healthcheck"), f"{path}: services.{name}.healthcheck"),
    )
    given = document.get(_EXTENSION, {})
    config = _config(_fields(container), given, f"{path}: {_EXTENSION}", path.parent)
    if config.network and "network" not in given:
        _warn_of_open_egress(path)
    return Machine(config, name)


def _unextended(table: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in table.items() if not str(key).startswith("x-")}


def _plain_service(keys: Any, folder: Path) -> Any:
    """Without what is read here or is moot, and with a build context that Inspect made absolute."""
    if not isinstance(keys, dict):
        return keys
    keys = _unextended(keys)
    for key in ("healthcheck", "stop_grace_period"):
        keys.pop(key, None)
    build = {"context": build} if isinstance(build := keys.get("build"), str) else build
    if isinstance(build, dict) and os.path.isabs(context := str(build.get("context"))):
        keys["build"] = build | {"context": os.path.relpath(context, folder)}
    return keys


class _Healthcheck(BaseModel):
    """Its timings are left out. They were chosen for a container, and a VM may be emulated."""

    test: str | list[str] = ""
    disable: bool = False


def _health_command(given: object, place: str) -> str | None:
    check = validate(_Healthcheck, given or {}, place)
    match ["NONE"] if check.disable else check.test:
        case str(command) | ["CMD-SHELL", command]:
            return command.replace("$$", "$") or None
        case ["CMD", *argv]:
            return shlex.join(argv).replace("$$", "$") or None
        case ["NONE"]:
            return None
    raise InputError(f"{place}: test: should start with CMD, CMD-SHELL or NONE")


@cache
def _warn_of_open_egress(path: Path) -> None:
    _log.warning(
        "%s has no `network_mode: none`, so its VMs get open egress; to limit it, set %s.network",
        path,
        _EXTENSION,
    )
