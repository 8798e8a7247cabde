"""A config as Python code gives it: the path of a TOML file, or a mapping with the same keys."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, model_validator

from envfarm import plugins
from envfarm.config import Errors, FarmConfig, Limits, ModelConfig, RunConfig
from envfarm.config.base import Table
from envfarm.config.harness import HarnessConfig
from envfarm.errors import InputError
from envfarm.formats.config_file import load_config, overrides_in
from envfarm.harness.tool import Tool
from envfarm.inputs import ModelT

Config = str | os.PathLike[str] | Mapping[str, Any]

_MAX_DEPTH = 64


class EnvConfig(Table):
    farm: FarmConfig = FarmConfig()
    limits: Limits = Limits()
    harness: HarnessConfig = HarnessConfig()
    errors: Errors = Errors()
    models: dict[str, ModelConfig] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _passes_over_a_runs_other_keys(cls, table: dict[str, Any]) -> dict[str, Any]:
        others = RunConfig.model_fields.keys() - cls.model_fields.keys()
        return {key: value for key, value in table.items() if key not in others}


def read_config(model: type[ModelT], config: Config, out: str | None = None) -> ModelT:
    moved = overrides_in({"out": out}, "out") if out is not None else []
    if isinstance(config, str | os.PathLike):
        return load_config(model, Path(config).expanduser(), moved)
    if not isinstance(config, Mapping):
        raise InputError(f"config: should be a path or a mapping (got {type(config).__name__})")
    table = as_table(config)
    if {"tasks", "mix"} <= table.keys():
        # As flags, the later would silently replace the earlier.
        raise InputError("config: mix: takes the place of `tasks`, so give only one of them")
    return load_config(model, None, overrides_in(table, "config") + moved)


def as_table(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, in the types that TOML has. A key whose value is None is left out."""
    table: dict[str, Any] = _plain(config, 0)
    return {key: value for key, value in table.items() if value is not None}


def _plain(value: object, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise InputError("config: nested too deeply")
    match value:
        case Mapping():
            if not all(isinstance(key, str) for key in value):
                raise InputError("config: has a key that is not a string")
            return {key: _plain(item, depth + 1) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item, depth + 1) for item in value]
        case os.PathLike():
            return os.fspath(value)
        case type() if issubclass(value, Tool):
            try:
                return plugins.name_of("tools", value)
            except ValueError as error:
                raise InputError(f"config: {error}") from None
    return value
