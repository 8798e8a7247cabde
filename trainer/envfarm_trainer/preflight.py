"""Checks that need no torch, so that bad input fails before anything slow starts."""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from envfarm.config.size import SizeConfig
from envfarm.errors import InputError

Config = TypeVar("Config", bound=SizeConfig)

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def require_train_extra(*more: str) -> None:
    for package in ("torch", "transformers", "llguidance", *more):
        if find_spec(package) is None:
            raise InputError(f"{package} is not installed; install envfarm with its `train` extra")


def fitted(config: Config, table: str) -> Config:
    """Under a torchrun of the user's, its first process starts as many ranks as that has."""
    if config.lora and find_spec("peft") is None:
        raise InputError("peft is not installed; install envfarm with its `train` extra")
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return config
    ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    if os.environ["RANK"] != "0" or int(os.environ["WORLD_SIZE"]) != ranks:
        raise InputError(
            f"envfarm runs torchrun itself, on one host: run it alone with {table}.ranks = {ranks}"
        )
    if config.ranks not in (1, ranks):
        raise InputError(f"{table}.ranks is {config.ranks}, but torchrun started {ranks} processes")
    return config.model_copy(update={"ranks": ranks})


def locate_model(name: str) -> str:
    """The absolute path of a model's folder, or else the name to ask the hub for."""
    if not name:
        raise InputError("no model named; give a folder or a hub name, as in hf:Qwen/Qwen3-0.6B")
    try:
        folder = Path(name).expanduser()
        if _HUB_NAME.fullmatch(name) and not Path(folder.parts[0]).exists():
            return name
        if not folder.is_dir():
            raise InputError(f"{name}: no such model folder")
        if not (folder / "config.json").is_file():
            raise InputError(f"{name}: not a model folder, as it has no config.json")
    except (OSError, RuntimeError) as error:
        raise InputError(f"{name}: {first_line(error)}") from None
    return str(folder.resolve())


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
