"""Builds a config from a TOML file and the flags that override it."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from envfarm import image_names, plugins
from envfarm.errors import InputError
from envfarm.inputs import ModelT, explain, first_fault, read_toml

_ALWAYS_PATHS = {"tasks", "out", "data", "folder", "dir", "evaluation", "hand_over"}
_SOMETIMES_PATHS = {"policy", "spec", "model", "draft", "trainer"}
_NESTED_TABLES = {("sampling", "engine"), ("train", "weights")}
_REMOTE = {"openai", "vllm", "sglang"}
_REPLACES = {"tasks": "mix", "mix": "tasks"}
_MAX_KEY_PARTS = 8


@dataclass(frozen=True)
class Override:
    flag: str
    key: str
    value: object


def overrides_from(
    flags: Mapping[str, tuple[str, object]], assignments: Sequence[str]
) -> list[Override]:
    """`flags` maps each flag to its key and its value, which is `None` if it was not given."""
    given = [
        Override(flag, key, value) for flag, (key, value) in flags.items() if value is not None
    ]
    return given + [parse_assignment(text) for text in assignments]


def parse_assignment(text: str) -> Override:
    """`KEY=VALUE`, where the value is TOML or else a bare string."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not all(key.split(".")) or key.count(".") >= _MAX_KEY_PARTS:
        raise InputError(f"--set {text[:200]}: should be KEY=VALUE, such as limits.turns=20")
    try:
        return Override("--set", key, tomllib.loads(f"value = {value}")["value"])
    except (tomllib.TOMLDecodeError, RecursionError):
        return Override("--set", key, value)


def overrides_in(table: dict[str, Any], place: str) -> list[Override]:
    """A whole config that is in no file, so its paths are relative to the current folder."""
    return [Override(place, key, value) for key, value in _anchored(table, Path()).items()]


def load_config(model: type[ModelT], file: Path | None, overrides: Sequence[Override]) -> ModelT:
    """A path in the file is relative to the file. A path in a flag is relative to the shell."""
    data = _anchored(read_toml(file), file.parent) if file else {}
    for override in overrides:
        _assign(data, override)
    try:
        return model.model_validate(data)
    except ValidationError as error:
        key = ".".join(map(str, first_fault(error)["loc"]))
        flags = [o.flag for o in overrides if key and _overlap(key, o.key)]
        place = flags[-1] if flags else file
        raise InputError(f"{place}: " * bool(place) + explain(model, error)) from None


def _overlap(first: str, second: str) -> bool:
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")


def _assign(data: dict[str, Any], override: Override) -> None:
    if override.value and override.key in _REPLACES:
        data.pop(_REPLACES[override.key], None)
    *tables, last = override.key.split(".")
    for name in tables:
        data = data.setdefault(name, {})
        if not isinstance(data, dict):
            raise InputError(f"{override.flag}: {override.key}: '{name}' is not a table")
    data[last] = _anchor(last, override.value, Path())


def _anchored(table: dict[str, Any], base: Path) -> dict[str, Any]:
    """Paths occur at the top level, in its tables, in `[[mix]]`, and in some tables of tables."""
    return {
        key: _anchor_table(key, value, base)
        if isinstance(value, dict)
        else _anchor(key, value, base)
        for key, value in table.items()
    }


def _anchor_table(name: str, table: dict[str, Any], base: Path) -> dict[str, Any]:
    return {
        key: _anchor_table("", value, base)
        if isinstance(value, dict) and (name == "models" or (name, key) in _NESTED_TABLES)
        else _anchor(key, value, base)
        for key, value in table.items()
    }


def _anchor(key: str, value: Any, base: Path) -> Any:
    if key == "data" and isinstance(value, list):
        return [_anchor("tasks", item, base) for item in value]
    if key == "tools" and isinstance(value, list):
        return [plugins.anchored(tool, base) if isinstance(tool, str) else tool for tool in value]
    if key == "mix" and isinstance(value, list):
        return [_anchor_table(key, p, base) if isinstance(p, dict) else p for p in value]
    if key == "agent" and isinstance(value, dict):
        return _anchor_table(key, value, base)
    if not isinstance(value, str) or not value:
        return value
    if "\0" in value:
        raise InputError(f"{key}: has a NUL character")
    if key in _ALWAYS_PATHS or (key == "store" and "://" not in value):
        return os.path.abspath(base / os.path.expanduser(value))
    if key == "image":
        return image_names.anchored(value, base)
    if key in _SOMETIMES_PATHS:
        name, colon, rest = value.partition(":")
        if name.endswith(".py") or key in ("model", "draft"):
            return _if_exists(name, base) + colon + rest
        # A server's name for a model is no path, even if a folder here has that name.
        is_local = key != "trainer" and name not in _REMOTE
        return name + colon + (_if_exists(rest, base) if is_local else rest)
    return value


def _if_exists(name: str, base: Path) -> str:
    """A name that is not a path here may be a model on the hub."""
    path = os.path.abspath(base / os.path.expanduser(name))
    return path if name and os.path.exists(path) else name
